"""The FP8 ops on DTensors. Rows may be split, as long as no scale covers two ranks' values."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..runtime.sharding import Split, rows
from .arguments import Block


def ffn(op: Callable[..., Tensor], *arguments: Any) -> Any:
    block = Block(*arguments[:9])
    axes = rows(block.x)
    split = Split(block, (block.x, axes))
    tensors = [
        split.local(tensor, axes if name in ("x", "residual") else ())
        for name, tensor in zip(Block._fields[:9], block, strict=False)
    ]
    return split.whole(op(*tensors, *arguments[9:]), axes, block.out_shape)


def quantize(op: Callable[..., Any], x: Tensor, kind: str, block: tuple[int, ...]) -> Any:
    whole = {"row": 1, "block": 2, "tensor": x.dim()}[kind]
    axes = rows(x, whole)
    split = Split((x,), (x, axes))
    values, scales = op(split.local(x, axes), kind, block)
    leading = x.shape[: x.dim() - whole]
    scale_shape = (*leading, *scales.shape[len(leading) :])
    return split.whole(values, axes, x.shape), split.whole(scales, axes, scale_shape)
