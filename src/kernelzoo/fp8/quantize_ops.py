"""`quantize_fp8`, with its checks and its custom op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.device import describe
from ..runtime.op_routes import inference_op
from ..runtime.plans import Planned
from ..runtime.sizes import ceil_div
from . import portable, quantize_launch, sharding
from .arguments import FP8


def quantize_fp8(
    x: Tensor, *, granularity: str | Sequence[int] = "tensor"
) -> tuple[Tensor, Tensor]:
    """Return float8_e4m3fn values and their fp32 scales, so that x is about values * scales.

    There is one scale for the "tensor", for each "row", or for each block of (rows, columns) in the
    last two axes. It maps the largest finite absolute value (amax) under it to 448, and is 1 where
    that is zero. Infinities saturate, and NaN stays NaN. The results carry no gradient.
    """
    result: tuple[Tensor, Tensor] = _quantize(x, *_parsed(granularity))
    return result


def _parsed(granularity: Any) -> tuple[str, tuple[int, ...]]:
    if isinstance(granularity, str) and granularity in ("tensor", "row"):
        return granularity, ()
    if (
        isinstance(granularity, tuple | list)
        and len(granularity) == 2
        and all(type(size) is int and size > 0 for size in granularity)
    ):
        return "block", tuple(granularity)
    raise ValueError(
        f"granularity is {granularity!r}; expected 'tensor', 'row' or a block's two sizes, "
        "such as (128, 128)"
    )


def _check(x: Tensor, kind: str) -> None:
    checks.float_tensors(x=x)
    if kind == "row":
        checks.has_axis("x", x)
    if kind == "block" and x.dim() < 2:
        raise ValueError(f"x has shape {list(x.shape)}; expected at least two axes, for blocks")


def _scale_shape(x: Tensor, kind: str, block: Sequence[int]) -> tuple[int, ...]:
    if kind == "block":
        return (*x.shape[:-2], ceil_div(x.shape[-2], block[0]), ceil_div(x.shape[-1], block[1]))
    return (*x.shape[:-1], 1) if kind == "row" else ()


@Planned
def _plan(
    tensors: tuple[Tensor, ...], kind: str, block: tuple[int, ...]
) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    (x,) = tensors
    _check(x, kind)
    scale_shape, size = _scale_shape(x, kind, block), x.numel()
    if size == 0:
        return lambda x: (
            x.new_empty(x.shape, dtype=FP8),
            x.new_ones(scale_shape, dtype=torch.float32),
        )
    if kind == "block":
        rows, columns = x.shape[-2:]
        sizes = (min(block[0], rows), min(block[1], columns))
    else:
        rows, columns = sizes = (1, x.shape[-1] if kind == "row" else size)
    if (device := describe(x.device)) is None:

        def run(x: Tensor) -> tuple[Tensor, Tensor]:
            values, scale = portable.quantize(x.detach().reshape(-1, rows, columns), sizes)
            return values.view(x.shape), scale.view(scale_shape)

        return run
    dense = quantize_launch.Rows(x.device, tuple(x.shape))
    if kind == "tensor":
        quantize = quantize_launch.per_tensor(device, dense)
    else:
        quantize = quantize_launch.per_block(device, dense, sizes, scale_shape)
    return lambda x: quantize(x.contiguous(), None, None)


def _fake(x: Tensor, kind: str, block: Sequence[int]) -> tuple[Tensor, Tensor]:
    scale_shape = _scale_shape(x, kind, block)
    return x.new_empty(x.shape, dtype=FP8), x.new_empty(scale_shape, dtype=torch.float32)


@inference_op(
    "quantize_fp8(Tensor x, str kind, SymInt[] block) -> (Tensor, Tensor)",
    check=lambda x, kind, block: _check(x, kind),
    fake=_fake,
    sharded=sharding.quantize,
)
def _quantize(x: Tensor, kind: str, block: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    return _plan.run((x,), kind, block)
