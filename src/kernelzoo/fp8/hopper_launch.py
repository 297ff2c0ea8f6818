"""Bound launches of `hopper_kernels` and `persistent_kernels`."""

from typing import Any

from ..runtime.cluster import ClusterLaunch
from ..runtime.descriptors import DescribedLaunch, matrix
from ..runtime.device import Device
from ..runtime.exchange import inbox_bytes
from ..runtime.launcher import Launch
from ..runtime.pipeline import GROUP_ROWS
from ..runtime.sizes import ceil_div
from . import hopper_kernels, persistent_kernels
from .arguments import FP8
from .tiles import Persistent, Product, Resident

# With this many weights on their way, a program has time to quantise x before it asks for more.
_AHEAD_BYTES = 32 << 10


def up(device: Device, tile: Resident | Persistent, sizes: Product, **strides: Any) -> Launch:
    if isinstance(tile, Persistent):
        return _persistent(persistent_kernels.fp8_up_persistent, device, tile, sizes, **strides)
    return Launch(
        hopper_kernels.fp8_up_resident,
        (sizes.tiles(tile.tokens, tile.channels),),
        device,
        depth=sizes.depth,
        AHEAD=min(tile.steps, ceil_div(_AHEAD_BYTES, tile.channels * tile.fold * tile.step)),
        SPARE_KIB=tile.spare_kib,
        **_arguments(tile, sizes),
        **strides,
    )


def down(device: Device, tile: Resident | Persistent, sizes: Product, **strides: Any) -> Launch:
    if isinstance(tile, Persistent):
        kernel = persistent_kernels.fp8_down_persistent
        return _persistent(kernel, device, tile, sizes, x_stride=sizes.depth, **strides)
    kernel, grid = hopper_kernels.fp8_down_resident, (sizes.tiles(tile.tokens, tile.channels),)
    arguments = _arguments(tile, sizes) | strides | {"CLUSTER": tile.cluster}
    if tile.cluster == 1:
        return Launch(kernel, grid, device, **arguments)
    inbox = inbox_bytes(tile.channels, tile.tokens)
    return ClusterLaunch(kernel, grid, device, inbox, **arguments)


def _persistent(
    kernel: object, device: Device, tile: Persistent, sizes: Product, x_stride: int, **strides: Any
) -> Launch:
    rows, depth, width = sizes
    matrices = [
        matrix(FP8, (rows, depth), x_stride, (GROUP_ROWS.value, tile.step)),
        matrix(FP8, (width, depth), depth, (tile.channels, tile.step)),
    ]
    grid = (min(sizes.tiles(tile.tokens, tile.channels), device.multiprocessors),)
    constants = {"DEPTH": depth, "WIDTH": width, "TILE": tile}
    return DescribedLaunch(
        kernel, grid, device, matrices, warps=4, rows=rows, **constants, **strides
    )


def _arguments(tile: Resident, sizes: Product) -> dict[str, Any]:
    return {
        "warps": tile.warps,
        "rows": sizes.rows,
        "tokens": ceil_div(sizes.rows, ceil_div(sizes.rows, tile.tokens)),
        "DEPTH": sizes.depth,
        "WIDTH": sizes.width,
        "CHANNELS": tile.channels,
        "TOKENS": tile.tokens,
        "FOLD": tile.fold,
        "STEP": tile.step,
        "STEPS": tile.steps,
        "RUN": tile.run,
    }
