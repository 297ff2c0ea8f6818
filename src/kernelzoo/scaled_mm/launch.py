"""Bound launches of one GEMM, with the quantiser before it and the sum of split-K after it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..fp8.arguments import FP8
from ..fp8.quantize_launch import Rows, per_block
from ..moe.formats import GROUP
from ..moe.specs import Gemm
from ..runtime.architectures import specialized
from ..runtime.device import Device
from ..runtime.dispatch import empty
from ..runtime.launcher import Launch
from ..runtime.sizes import ceil_div
from . import kernels, tiles
from .arguments import Layer, granularities, shared_granularity

_SUM_BLOCK = 1024


class Input(NamedTuple):
    """The left operand, whose rows are dense."""

    place: torch.device
    dtype: torch.dtype
    """Of the results, and of x unless that is `quantized`."""
    rows: int
    stride: int
    quantized: bool = False


class Projection(NamedTuple):
    run: Callable[[Tensor, Tensor | None, Sequence[Tensor]], tuple[Tensor, Tensor | None]]
    """From x, its scales if it is quantised, and the layers' tensors, to the result and its own."""
    requantizes: bool


def projection(
    device: Device,
    x: Input,
    layers: Sequence[Layer],
    shape: tuple[int, ...],
    activation: str = "",
    following: Layer | None = None,
) -> Projection:
    """With an `activation` the layers are the gate and the up one. Or else their results follow
    each other in memory.

    Where it can, the GEMM then quantises its result for the `following` layer.
    """
    gemm, widths = _spec(layers, activation), tuple(len(layer.weight) for layer in layers)
    # A token's scale would need all of its hidden values, and a CTA has only some.
    in_groups = following is not None and "block" in granularities(following)
    own: Any = specialized(device, __package__) if len(layers) < 3 else None
    tile = own and own.pick_tile(device, gemm, x, in_groups)
    tile = tile or tiles.pick(
        device, gemm, x.rows, 0 if x.quantized else x.dtype.itemsize, in_groups
    )
    quantize, scale_stride = None, ceil_div(x.rows, 4) * 4  # As in `formulas.scale_stride`.
    if not (x.quantized or tile.quantizes):
        rows = Rows(x.place, (x.rows, gemm.k), x.stride)
        block = 1, GROUP if gemm.blocks else gemm.k
        quantize = per_block(device, rows, block, (x.rows, gemm.x_scale_stride), scale_stride)
    if isinstance(tile, tiles.Streamed):
        multiply = _streamed(device, x, gemm, tile, widths, layers[0].bias is not None)
    else:
        multiply = own.bind(device, gemm, tile, x)
    if tile.splits > 1:
        multiply = _summed(device, x, gemm, tile.splits, multiply)
    new_out = empty(shape, FP8 if tile.requantizes else x.dtype, x.place)
    new_scale: Callable[[], Tensor | None] = lambda: None  # noqa: E731
    if tile.requantizes:
        new_scale = empty((ceil_div(gemm.width, GROUP), scale_stride), torch.float32, x.place)

    def run(x: Tensor, scale: Tensor | None, tensors: Sequence[Tensor]) -> tuple[Tensor, Any]:
        if quantize:
            x, scale = quantize(x, None, None)
        out, out_scale = new_out(), new_scale()
        multiply(x, scale, tensors, out, out_scale)
        return out, out_scale

    return Projection(run, tile.requantizes)


def _spec(layers: Sequence[Layer], activation: str) -> Gemm:
    """To the experts' device functions, a dense layer is one expert."""
    k, granularity = layers[0].weight.shape[1], shared_granularity(layers)
    blocks = granularity == "block"
    groups = ceil_div(k, GROUP) if blocks else 1
    return Gemm(
        k=k,
        width=sum(len(layer.weight) for layer in layers[: 1 if activation else None]),
        activation=activation,
        experts=1,
        x_stride=k,
        expert_stride=0,
        row_stride=k,
        k_stride=1,
        x_scale_stride=groups,
        row_scale_stride=0 if granularity == "tensor" else groups,
        k_scale_stride=int(blocks),
        blocks=blocks,
    )


def _streamed(
    device: Device, x: Input, gemm: Gemm, tile: tiles.Streamed, widths: tuple[int, ...], bias: bool
) -> Callable[..., None]:
    across = sum(ceil_div(width, tile.channels) for width in widths)
    kernel, constants = kernels.fp8_linear_streamed, {"WIDTHS": widths}
    if gemm.activation:
        kernel, constants = kernels.fp8_gated_streamed, {"DTYPE": kernels.DTYPES[x.dtype]}
        across = ceil_div(gemm.weight_count, tile.channels)
    run = Launch(
        kernel,
        (ceil_div(x.rows, tile.tokens) * across, tile.splits),
        device,
        warps=tile.warps,
        rows=x.rows,
        k=gemm.k,
        x_stride=x.stride if tile.quantizes else gemm.k,
        GEMM=gemm,
        TILE=tile,
        NATIVE=device.fp8,
        **constants,
    ).run
    if gemm.activation:
        return lambda x, scale, tensors, out, out_scale: run(x, scale, *tensors, out, out_scale)
    each, unused = 2 + bias, (None,) * (3 - len(widths))
    no_biases = () if bias else (None,) * 3

    def multiply(x: Tensor, scale: Tensor | None, tensors: Any, out: Tensor, _: None) -> None:
        biases = no_biases or (*tensors[2::3], *unused)
        run(x, scale, *tensors[::each], *unused, *tensors[1::each], *unused, *biases, out)

    return multiply


def _summed(
    device: Device, x: Input, gemm: Gemm, splits: int, multiply: Callable[..., None]
) -> Callable[..., None]:
    size = x.rows * gemm.width
    new_partials = empty((splits, size), torch.float32, x.place)
    grid = (ceil_div(size, _SUM_BLOCK),)
    add_up = Launch(
        kernels.fp8_linear_sum, grid, device, warps=4, size=size, SPLITS=splits, BLOCK=_SUM_BLOCK
    ).run

    def run(x: Tensor, scale: Tensor | None, tensors: Any, out: Tensor, _: None) -> None:
        multiply(x, scale, tensors, partials := new_partials(), None)
        add_up(partials, out)

    return run
