"""The norms on DTensors. Rows may be split, as in sequence parallelism."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..runtime.sharding import Split, is_dtensor, rows


def rms_norm(op: Callable[..., Tensor], x: Tensor, weight: Tensor, *options: float) -> Any:
    axes = rows(x)
    split = Split((x, weight), (x, axes))
    return split.whole(op(split.local(x, axes), split.local(weight), *options), axes, x.shape)


def add_rms_norm(
    op: Callable[..., Any], x: Tensor, residual: Tensor, weight: Tensor, *options: float
) -> Any:
    axes = rows(x)
    split = Split((x, residual, weight), (residual, axes), (x, axes))
    outputs = op(split.local(x, axes), split.local(residual, axes), split.local(weight), *options)
    return tuple(split.whole(output, axes, x.shape) for output in outputs)


def in_place(op: Callable[..., None], input: Any, residual: Any, weight: Any, eps: float) -> None:
    axes = rows(input)
    split = Split((input, residual, weight), (input, axes))
    wanted = split.placements(axes, None)
    for name, tensor in (("input", input), ("residual", residual)):
        if not is_dtensor(tensor) or tensor.placements != wanted:
            found = f"has placements {tensor.placements}" if is_dtensor(tensor) else "is no DTensor"
            raise ValueError(f"{name} {found}; expected {wanted}, since it is overwritten")
    op(input.to_local(), residual.to_local(), split.local(weight), eps)
