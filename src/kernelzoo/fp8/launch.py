"""Bound launches of the FP8 feed-forward block, and the copies that its kernels may need.

Gluon is experimental, so `hopper_launch` is imported only once a rule has chosen its kernels.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..runtime import layout
from ..runtime.device import Device
from ..runtime.launcher import Launch
from ..runtime.sizes import ceil_div
from . import kernels, tiles
from .arguments import UNIT, Block, Scales
from .tiles import Product, Resident, Streamed

Run = Callable[..., None]
Again = Callable[[Block, Scales], Tensor]

_INPUT_RUNS = 128


def block(device: Device, example: Block, again: Again) -> Callable[..., Tensor]:
    """Return a function of a `Block`'s fields and the scales. `again` runs a block of copies."""
    if device.index is not None and not device.fp8:
        raise RuntimeError(
            "the FP8 blocks need a GPU of compute capability 8.9 or later; "
            f"{example.x.device} has {device.capability / 10}"
        )
    if unreadable := _unreadable(example):
        return partial(_on_copies, again, unreadable)
    (width, depth), rows = example.up_weight.shape, layout.row_count(example.x)
    out_shape = example.out_shape
    quantize, up, down = _launches(device, example)
    like_residual = example.residual.shape == out_shape and example.residual.is_contiguous()
    new_out = torch.empty_like if like_residual else lambda t: t.new_empty(out_shape)

    def run(*arguments: Any) -> Tensor:
        x, up_weight, up_bias, inverse, down_weight, down_bias, residual, gate = arguments[:8]
        input_inverse, out, quantized, hidden, scales = arguments[8:]
        addresses = x.data_ptr() | up_weight.data_ptr() | down_weight.data_ptr()
        for optional in (input_inverse, quantized, hidden):
            if optional is not None:
                addresses |= optional.data_ptr()
        if addresses % UNIT:
            return _on_copies(again, _misaligned(Block(*arguments[:-1])), *arguments)
        up_alpha, down_alpha, input_scale, hidden_scale = scales
        if hidden is None:
            hidden = up_weight.new_empty((rows, width))
        result: Tensor = new_out(residual) if out is None else out
        if quantize:
            if quantized is None:
                quantized = up_weight.new_empty((rows, depth))
            quantize(x, input_inverse, quantized, numbers=(1 / input_scale,))
            x, input_inverse = quantized, None
        numbers = (up_alpha, 1 / input_scale, 1 / hidden_scale)
        up(x, input_inverse, up_weight, up_bias, inverse, hidden, numbers=numbers)
        down(hidden, down_weight, down_bias, gate, residual, result, numbers=(down_alpha,))
        return result

    return run


def _stride(tensor: Tensor | None, shape: tuple[int, ...]) -> int | None:
    return shape[-1] if tensor is None else layout.row_stride(tensor.expand(shape))


def _unreadable(example: Block) -> list[str]:
    def readable(name: str, tensor: Tensor) -> bool:
        if name in ("gate", "residual", "out"):
            return _stride(tensor, example.out_shape) is not None
        if name == "x":
            stride = layout.row_stride(tensor)
            return stride is not None and stride % UNIT == 0
        return tensor.is_contiguous()

    named = example._asdict().items()
    return [name for name, t in named if t is not None and t.numel() and not readable(name, t)]


def _misaligned(block: Block) -> list[str]:
    wide = ("x", "up_weight", "down_weight", "up_inverse_scale", "input_scratch", "hidden_scratch")
    named = block._asdict()
    return [name for name in wide if named[name] is not None and named[name].data_ptr() % UNIT]


def _on_copies(again: Again, names: list[str], *arguments: Any) -> Tensor:
    """Copy the named operands, and do without the named buffers."""
    given = Block(*arguments[:-1])
    copies: dict[str, Any] = {}
    for name in names:
        tensor = getattr(given, name)
        if name in ("gate", "residual"):
            tensor = tensor.expand(given.out_shape)
        buffer = name in ("out", "input_scratch", "hidden_scratch")
        copies[name] = None if buffer else tensor.clone(memory_format=torch.contiguous_format)
    result = again(given._replace(**copies), arguments[-1])
    return result if given.out is None or given.out is result else given.out.copy_(result)


def _launches(device: Device, example: Block) -> tuple[Run | None, Run, Run]:
    (width, depth), rows = example.up_weight.shape, layout.row_count(example.x)
    up, down = Product(rows, depth, width), Product(rows, width, example.out_shape[-1])
    chosen = tiles.block(device, up, down, example.x.element_size())
    x_stride = layout.dense_row_stride(example.x)
    strides = {
        f"{name}_stride": _stride(getattr(example, name), example.out_shape)
        for name in ("gate", "residual", "out")
    }
    return (
        _input(device, rows, depth, x_stride) if chosen.quantizes_first else None,
        _up(device, chosen.up, up, x_stride=depth if chosen.quantizes_first else x_stride),
        _down(device, chosen.down, down, **strides),
    )


def _nothing(*tensors: object, numbers: object) -> None:
    """Stands for a launch without programs."""


def _input(device: Device, rows: int, width: int, stride: int) -> Run:
    if rows * width == 0:
        return _nothing
    return Launch(
        kernels.fp8_input,
        (ceil_div(rows * width, UNIT * _INPUT_RUNS),),
        device,
        warps=4,
        rows=rows,
        x_stride=stride,
        WIDTH=width,
        BLOCK=_INPUT_RUNS,
        NATIVE=device.fp8,
    ).run


def _up(device: Device, tile: Resident | Streamed, sizes: Product, **strides: object) -> Run:
    if isinstance(tile, Streamed):
        return _streamed(kernels.fp8_up_streamed, device, tile, sizes, **strides)
    from . import hopper_launch

    return hopper_launch.up(device, tile, sizes, **strides)


def _down(device: Device, tile: Resident | Streamed, sizes: Product, **strides: object) -> Run:
    if isinstance(tile, Streamed):
        return _streamed(kernels.fp8_down_streamed, device, tile, sizes, **strides)
    from . import hopper_launch

    return hopper_launch.down(device, tile, sizes, **strides)


def _streamed(
    kernel: object, device: Device, tile: Streamed, sizes: Product, **strides: object
) -> Run:
    if not (programs := sizes.tiles(tile.tokens, tile.channels)):
        return _nothing
    return Launch(
        kernel,
        (programs,),
        device,
        warps=tile.warps,
        rows=sizes.rows,
        depth=sizes.depth,
        DEPTH=sizes.depth,
        WIDTH=sizes.width,
        CHANNELS=tile.channels,
        TOKENS=tile.tokens,
        FOLD=tile.fold,
        STEP=tile.step,
        STAGES=tile.stages,
        RUN=tile.run,
        PREFETCH=tile.prefetch,
        NATIVE=device.fp8,
        **strides,
    ).run
