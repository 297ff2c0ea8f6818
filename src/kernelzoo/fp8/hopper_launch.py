"""Bound launches of `hopper_kernels`."""

from typing import Any

from ..runtime.cluster import ClusterLaunch
from ..runtime.device import Device
from ..runtime.exchange import inbox_bytes
from ..runtime.launcher import Launch
from ..runtime.sizes import ceil_div
from . import hopper_kernels
from .tiles import Product, Resident

# With this many weights on their way, a program has time to quantise x before it asks for more.
_AHEAD_BYTES = 32 << 10


def up(device: Device, tile: Resident, sizes: Product, **strides: Any) -> Launch:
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


def down(device: Device, tile: Resident, sizes: Product, **strides: Any) -> Launch:
    kernel, grid = hopper_kernels.fp8_down_resident, (sizes.tiles(tile.tokens, tile.channels),)
    arguments = _arguments(tile, sizes) | strides | {"CLUSTER": tile.cluster}
    if tile.cluster == 1:
        return Launch(kernel, grid, device, **arguments)
    inbox = inbox_bytes(tile.channels, tile.tokens)
    return ClusterLaunch(kernel, grid, device, inbox, **arguments)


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
