"""The arguments of an FP8 feed-forward block, and their checks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.device import describe
from ..runtime.layout import row_count

FP8 = torch.float8_e4m3fn
UE8M0 = torch.float8_e8m0fnu
"""A power of two in a byte."""
SCALE_DTYPES = (*checks.FLOATS, UE8M0)
"""Those in which checkpoints store their weights' scales."""
UNIT = 16
"""Widths are multiples of this: the bytes in one load."""
BUFFERS = ("out", "input_scratch", "hidden_scratch")

# Within these bounds a scale and its reciprocal are both normal fp32 numbers.
_SMALLEST, _LARGEST = 2.0**-126, 2.0**126


class Block(NamedTuple):
    """The tensors of either op. Those that it does not take, or was not given, are None."""

    x: Tensor
    up_weight: Tensor
    up_bias: Tensor
    down_inverse_scale: Tensor
    down_weight: Tensor
    down_bias: Tensor
    residual: Tensor
    gate: Tensor | None = None
    up_inverse_scale: Tensor | None = None
    out: Tensor | None = None
    input_scratch: Tensor | None = None
    hidden_scratch: Tensor | None = None

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.x.shape[:-1], self.down_weight.shape[0])


Scales = tuple[float, float, float, float]
"""up_alpha, down_alpha, input_scale and hidden_scale."""


def require_fp8(what: str, place: torch.device) -> None:
    device = describe(place)
    if device and device.index is not None and not device.fp8:
        raise RuntimeError(
            f"{what} need compute capability 8.9 or later; {place} has {device.capability / 10}. "
            "Use bf16 or fp16 weights"
        )


def checked_scales(up_alpha: Any, down_alpha: Any, input_scale: Any, hidden_scale: Any) -> Scales:
    if not (  # The usual case is told quickly, since this runs on every call.
        type(up_alpha) is type(down_alpha) is type(input_scale) is type(hidden_scale) is float
        and -_LARGEST <= up_alpha <= _LARGEST
        and -_LARGEST <= down_alpha <= _LARGEST
        and _SMALLEST <= input_scale <= _LARGEST
        and _SMALLEST <= hidden_scale <= _LARGEST
    ):
        up_alpha = _scale("up_alpha", up_alpha, -_LARGEST)
        down_alpha = _scale("down_alpha", down_alpha, -_LARGEST)
        input_scale = _scale("input_scale", input_scale, _SMALLEST)
        hidden_scale = _scale("hidden_scale", hidden_scale, _SMALLEST)
    return up_alpha, down_alpha, input_scale, hidden_scale


def _scale(name: str, value: Any, least: float) -> float:
    if isinstance(value, Tensor):
        raise TypeError(f"{name} is a Tensor; expected a float (read it once, with .item())")
    checks.number(name, value)
    if not least <= value <= _LARGEST:
        raise ValueError(f"{name} is {value}; expected {least:.3g} to {_LARGEST:.3g}")
    return float(value)


def checked_block(tensors: dict[str, Any]) -> Block:
    in_fp8 = ["up_weight", "down_weight", "input_scratch", "hidden_scratch"]
    in_fp8 += ["x"] if "gate" in tensors else []
    in_order = [name for name in Block._fields if name in tensors]
    checks.typed_tensors(
        {name: (tensors[name], (FP8,) if name in in_fp8 else checks.FLOATS) for name in in_order}
    )
    block = Block(**tensors)
    for name in in_order:
        if name not in in_fp8:
            checks.dtype(name, tensors[name], block.residual.dtype, "like residual")
    _check_shapes(block)
    return block


def _check_shapes(block: Block) -> None:
    checks.has_axis("x", block.x)
    k = block.x.shape[-1]
    for name, weight in (("up_weight", block.up_weight), ("down_weight", block.down_weight)):
        if weight.dim() != 2 or weight.shape[0] % UNIT or weight.shape[1] % UNIT:
            raise ValueError(
                f"{name} has shape {list(weight.shape)}; expected two sizes that are multiples of "
                f"{UNIT} (pad the block with zeros)"
            )
    width, out_width = block.up_weight.shape[0], block.down_weight.shape[0]
    checks.shape("up_weight", block.up_weight, (width, k), "ending like x")
    why = "a column for each row of up_weight"
    checks.shape("down_weight", block.down_weight, (out_width, width), why)
    for name, vector, size, of in (
        ("up_inverse_scale", block.up_inverse_scale, k, "column of x"),
        ("up_bias", block.up_bias, width, "row of up_weight"),
        ("down_inverse_scale", block.down_inverse_scale, width, "row of up_weight"),
        ("down_bias", block.down_bias, out_width, "row of down_weight"),
    ):
        if vector is not None:
            checks.shape(name, vector, (size,), f"a value for each {of}")
    for name, tensor in (("gate", block.gate), ("residual", block.residual)):
        if tensor is not None:
            _check_broadcast(name, tensor, block.out_shape)
    if block.out is not None:
        checks.shape("out", block.out, block.out_shape, "by x and down_weight")
    rows = row_count(block.x)
    _check_scratch("input_scratch", block.input_scratch, rows, k)
    _check_scratch("hidden_scratch", block.hidden_scratch, rows, width)


def _check_broadcast(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if not (
        1 <= tensor.dim() <= len(shape)
        and tensor.shape[-1] == shape[-1]
        and all(size == wanted or size == 1 for size, wanted in sizes)
    ):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; expected {list(shape)}, by x and down_weight, "
            "or leading axes that broadcast to those"
        )


def _check_scratch(name: str, scratch: Tensor | None, rows: int, width: int) -> None:
    if scratch is None:
        return
    if scratch.dim() == 0 or scratch.shape[-1] != width or row_count(scratch) < rows:
        raise ValueError(
            f"{name} has shape {list(scratch.shape)}; expected [{rows}, {width}], or more rows"
        )
    if not scratch.is_contiguous():
        raise ValueError(f"{name} has strides {list(scratch.stride())}; expected a contiguous one")
