"""Bound launches of `hopper_kernels` and `persistent_kernels`."""

from typing import Any

from ..runtime.cluster import ClusterLaunch
from ..runtime.descriptors import DescribedLaunch, matrix
from ..runtime.device import Device
from ..runtime.exchange import inbox_bytes
from ..runtime.launcher import Launch
from ..runtime.sizes import ceil_div
from ..runtime.triton_internals import resize_first_box
from . import hopper_kernels, persistent_kernels
from .arguments import FP8
from .tiles import Persistent, Product, Resident

# With this many weights on their way, a program has time to quantise x before it asks for more.
_AHEAD_BYTES = 32 << 10


def up(device: Device, tile: Resident | Persistent, sizes: Product, **strides: Any) -> Launch:
    if isinstance(tile, Persistent):
        return RingLaunch(persistent_kernels.fp8_up_persistent, device, tile, sizes, **strides)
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
        return RingLaunch(kernel, device, tile, sizes, x_stride=sizes.depth, **strides)
    kernel, grid = hopper_kernels.fp8_down_resident, (sizes.tiles(tile.tokens, tile.channels),)
    arguments = _arguments(tile, sizes) | strides | {"CLUSTER": tile.cluster}
    if tile.cluster == 1:
        return Launch(kernel, grid, device, **arguments)
    inbox = inbox_bytes(tile.channels, tile.tokens)
    return ClusterLaunch(kernel, grid, device, tile.cluster, inbox, **arguments)


class RingLaunch(DescribedLaunch, ClusterLaunch):
    """Gives a kernel the memory for its `ring`, and loads of exactly a tile's tokens."""

    def __init__(
        self,
        kernel: Any,
        device: Device,
        tile: Persistent,
        sizes: Product,
        x_stride: int,
        **strides: Any,
    ) -> None:
        rows, depth, width = sizes
        box = (tile.channels, tile.step)
        super().__init__(
            kernel,
            (min(tile.clusters(sizes), device.multiprocessors // tile.cluster),),
            device,
            [matrix(FP8, (rows, depth), x_stride, box), matrix(FP8, (width, depth), depth, box)],
            size=tile.cluster,
            extra_bytes=tile.stages * (tile.stage_bytes + 16) + 1024,
            warps=4,
            rows=rows,
            DEPTH=depth,
            WIDTH=width,
            TILE=tile,
            **strides,
        )
        self._tokens = tile.tokens

    def _adapt(self, compiled: Any) -> None:
        super()._adapt(compiled)
        resize_first_box(compiled, self._tokens)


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
