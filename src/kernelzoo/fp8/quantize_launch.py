"""Plans of the FP8 quantiser. `quantize_kernels` explains `counts` and `capacity`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.device import Device
from ..runtime.dispatch import empty
from ..runtime.launcher import Launch
from ..runtime.sizes import ceil_div, power_of_two
from . import quantize_kernels as kernels
from .arguments import FP8

Quantize = Callable[[Tensor, Tensor | None, Tensor | None], tuple[Tensor, Tensor]]
"""From x, its static scale and the counts of its rows in use, to FP8 values and their scales."""

_MOST_AMAXES = 1024
# Up to this many programs each find the amax of all of x themselves, which saves a launch.
_ONE_PASS_PROGRAMS = 16
_SMALLEST_TILE, _LARGEST_TILE = 2048, 16384


class Rows(NamedTuple):
    """The tensor to quantise, whose last axis is dense."""

    device: torch.device
    shape: tuple[int, ...]
    stride: int | None = None
    """Between rows. None for a contiguous tensor."""
    capacity: int | None = None
    """The rows in a batch, if calls pass counts."""


def per_tensor(device: Device, x: Rows, static: bool = False) -> Quantize:
    size = math.prod(x.shape)
    flat = x.capacity is None and (x.stride is None or x.stride == x.shape[-1])
    # Smaller blocks spread a small tensor over more of an idle GPU.
    block = 4096 if flat and size > 4096 * device.sm_count else 2048
    columns = None if flat else x.shape[-1]
    segment = kernels.SEGMENT.value
    padded = size // columns * ceil_div(columns, segment) * segment if columns else size
    blocks = ceil_div(padded, block)
    count = min(blocks, 8 * device.sm_count, _MOST_AMAXES)
    two_passes = not static and blocks > _ONE_PASS_PROGRAMS
    common = {
        "size": size,
        "capacity": x.capacity,
        "COLUMNS": columns,
        "STRIDE": columns and (columns if x.stride is None else x.stride),
        "BLOCK": block,
    }
    find_amaxes = Launch(
        kernels.fp8_tensor_maxima, (count,), device, warps=block // 512, blocks=blocks, **common
    )
    quantize = Launch(
        kernels.fp8_quantize_tensor,
        (blocks,),
        device,
        warps=4,
        count=count,
        MOST_AMAXES=_MOST_AMAXES,
        STATIC=static,
        NATIVE=device.fp8,
        **common,
    )
    new_out, new_scale = _allocators(device, x, ())
    new_amaxes = empty((count,), torch.float32, x.device)

    def run(x: Tensor, scale: Tensor | None, counts: Tensor | None) -> tuple[Tensor, Tensor]:
        out, amaxes = new_out(), new_amaxes() if two_passes else None
        scale = new_scale() if scale is None else scale
        if two_passes:
            find_amaxes.run(x, counts, amaxes)
        quantize.run(x, counts, amaxes, out, scale)
        return _as_fp8(out), scale

    return run


def per_block(
    device: Device,
    x: Rows,
    block: tuple[int, int],
    scale_shape: tuple[int, ...],
    scale_stride: int | None = None,
) -> Quantize:
    """Blocks lie in the last two axes. A block of one whole row gives a scale for each row.

    With a `scale_stride`, a matrix's scales come transposed, in lines of that length.
    """
    (height, width), columns = block, x.shape[-1]
    rows = x.shape[-2] if height > 1 else 1
    wide = min(power_of_two(width), _LARGEST_TILE)
    tall = min(power_of_two(height), _LARGEST_TILE // wide)
    count = math.prod(scale_shape)
    group, warps = _spread(device, count, tall * wide)
    quantize = Launch(
        kernels.fp8_quantize_blocks,
        (ceil_div(count, group),),
        device,
        warps=warps,
        count=count,
        rows=rows,
        down=ceil_div(rows, height),
        capacity=x.capacity,
        scale_stride=scale_stride,
        COLUMNS=columns,
        STRIDE=columns if x.stride is None else x.stride,
        HEIGHT=height,
        WIDTH=width,
        GROUP=group,
        TALL=tall,
        WIDE=wide,
        NATIVE=device.fp8,
    )
    if scale_stride is not None:
        scale_shape = scale_shape[1], scale_stride
    new_out, new_scale = _allocators(device, x, scale_shape)

    def run(x: Tensor, _: Tensor | None, counts: Tensor | None) -> tuple[Tensor, Tensor]:
        out, scale = new_out(), new_scale()
        quantize.run(x, counts, out, scale)
        return _as_fp8(out), scale

    return run


def _spread(device: Device, count: int, values: int) -> tuple[int, int]:
    """Return a program's blocks and warps. On an idle card, each thread has fewer values."""
    group = max(1, _SMALLEST_TILE // values)
    if count > group * device.sm_count:
        return group, 4 if values <= 4096 else 8
    return max(1, group // 4), min(max(4, values // 512), 16)


def _allocators(
    device: Device, x: Rows, scale_shape: tuple[int, ...]
) -> tuple[Callable[[], Tensor], Callable[[], Tensor]]:
    dtype = FP8 if device.fp8 else torch.uint8
    return empty(x.shape, dtype, x.device), empty(scale_shape, torch.float32, x.device)


def _as_fp8(out: Tensor) -> Tensor:
    return out if out.dtype == FP8 else out.view(FP8)
