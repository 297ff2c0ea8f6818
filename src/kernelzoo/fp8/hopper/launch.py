"""Bound launches of `resident_kernels` and `persistent_kernels`."""

from typing import Any

from ...runtime.cluster import ClusterLaunch
from ...runtime.device import Device
from ...runtime.hopper.pipeline_launch import PipelineLaunch
from ...runtime.hopper.split_k import receive_bytes
from ...runtime.launcher import Launch
from ...runtime.sizes import ceil_div
from ...runtime.tma import matrix
from ...runtime.triton_internals import resize_first_box
from ..arguments import FP8
from ..tiles import GemmShape
from . import persistent_kernels, resident_kernels, tiles
from .tiles import Persistent, Resident

# With this many weights on their way, a CTA has time to quantise x before it asks for more.
_AHEAD_BYTES = 32 << 10


pick_tiles = tiles.block


def up(device: Device, tile: Resident | Persistent, sizes: GemmShape, **strides: Any) -> Launch:
    if isinstance(tile, Persistent):
        return _PersistentLaunch(
            persistent_kernels.fp8_up_persistent, device, tile, sizes, **strides
        )
    return Launch(
        resident_kernels.fp8_up_resident,
        (sizes.tiles(tile.tokens, tile.channels),),
        device,
        k=sizes.k,
        AHEAD=min(tile.steps, ceil_div(_AHEAD_BYTES, tile.channels * tile.fold * tile.block_k)),
        SPARE_KIB=tile.spare_kib,
        **_arguments(tile, sizes),
        **strides,
    )


def down(device: Device, tile: Resident | Persistent, sizes: GemmShape, **strides: Any) -> Launch:
    if isinstance(tile, Persistent):
        kernel = persistent_kernels.fp8_down_persistent
        return _PersistentLaunch(kernel, device, tile, sizes, x_stride=sizes.k, **strides)
    kernel, grid = resident_kernels.fp8_down_resident, (sizes.tiles(tile.tokens, tile.channels),)
    arguments = _arguments(tile, sizes) | strides | {"CLUSTER": tile.cluster}
    if tile.cluster == 1:
        return Launch(kernel, grid, device, **arguments)
    receive_buffer = receive_bytes(tile.channels, tile.tokens)
    return ClusterLaunch(kernel, grid, device, tile.cluster, receive_buffer, **arguments)


class _PersistentLaunch(PipelineLaunch):
    """Sizes x's TMA box to the tile's tokens."""

    def __init__(
        self,
        kernel: Any,
        device: Device,
        tile: Persistent,
        sizes: GemmShape,
        x_stride: int,
        **strides: Any,
    ) -> None:
        rows, k, width = sizes
        box = (tile.channels, tile.block_k)
        super().__init__(
            kernel,
            device,
            tile,
            tile.clusters(sizes),
            [matrix(FP8, (rows, k), x_stride, box), matrix(FP8, (width, k), k, box)],
            rows=rows,
            K=k,
            WIDTH=width,
            **strides,
        )
        self._tokens = tile.tokens

    def _adapt(self, compiled: Any) -> None:
        super()._adapt(compiled)
        resize_first_box(compiled, self._tokens)


def _arguments(tile: Resident, sizes: GemmShape) -> dict[str, Any]:
    return {
        "warps": tile.warps,
        "rows": sizes.rows,
        "tokens": ceil_div(sizes.rows, ceil_div(sizes.rows, tile.tokens)),
        "K": sizes.k,
        "WIDTH": sizes.width,
        "CHANNELS": tile.channels,
        "TOKENS": tile.tokens,
        "FOLD": tile.fold,
        "BLOCK_K": tile.block_k,
        "STEPS": tile.steps,
        "PROMOTE_EVERY": tile.promote_every,
    }
