"""Bound launches of `quantize_kernels`. Each plan returns the FP8 tensor and its scales."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..runtime.device import Device
from ..runtime.launcher import Launch
from ..runtime.sizes import ceil_div, power_of_two
from . import quantize_kernels as kernels
from .arguments import FP8

Plan = Callable[[Tensor], tuple[Tensor, Tensor]]

_BLOCK = 4096
_MOST_MAXIMA = 1024
_SMALLEST_TILE, _LARGEST_TILE = 2048, 16384


def whole(device: Device, size: int) -> Plan:
    blocks = ceil_div(size, _BLOCK)
    count = min(blocks, 8 * device.multiprocessors, _MOST_MAXIMA)
    common = {"size": size, "BLOCK": _BLOCK}
    find = Launch(kernels.fp8_tensor_maxima, (count,), device, warps=8, **common)
    quantize = Launch(
        kernels.fp8_quantize_tensor,
        (blocks,),
        device,
        warps=4,
        count=count,
        MAXIMA=_MOST_MAXIMA,
        NATIVE=device.fp8,
        **common,
    )

    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        x, bits, scale = _buffers(x, ())
        maxima = scale.new_empty(count)
        find.run(x, maxima)
        quantize.run(x, maxima, bits, scale)
        return bits.view(FP8), scale

    return run


def blocks(
    device: Device, rows: int, columns: int, block: tuple[int, int], scale_shape: tuple[int, ...]
) -> Plan:
    """For any number of matrices of `rows` by `columns`."""
    height, width = block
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
        COLUMNS=columns,
        HEIGHT=height,
        WIDTH=width,
        GROUP=group,
        TALL=tall,
        WIDE=wide,
        NATIVE=device.fp8,
    )

    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        x, bits, scale = _buffers(x, scale_shape)
        quantize.run(x, bits, scale)
        return bits.view(FP8), scale

    return run


def _spread(device: Device, count: int, values: int) -> tuple[int, int]:
    """Return a program's blocks and warps. On an idle card, each thread has fewer values."""
    group = max(1, _SMALLEST_TILE // values)
    if count > group * device.multiprocessors:
        return group, 4 if values <= 4096 else 8
    return max(1, group // 4), min(max(4, values // 512), 16)


def _buffers(x: Tensor, scale_shape: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    bits = x.new_empty(x.shape, dtype=torch.uint8)
    return x.contiguous(), bits, x.new_empty(scale_shape, dtype=torch.float32)
