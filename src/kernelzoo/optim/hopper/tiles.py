"""The tile rule of the sm_90 kernel, fitted to timings on an H200, and under load on an H100."""

from dataclasses import replace

from ...mlp.hopper.tiles import quickest
from ...runtime.device import Device
from ...runtime.hopper.pipeline_launch import Tile

_NARROW = Tile(128, 64, stages=4, slots=2, group_m=1)
_WIDE = Tile(256, 32, stages=4, slots=1, cluster=2)
# With fewer tokens, the wide tile's one slot cannot keep up with its GEMM.
_LEAST_WIDE_TOKENS = 2048
# An x of this size stays in L2, so tiles can run along the rows of the weight and its moments.
_CACHED_BYTES = 32 << 20


def update(device: Device, rows: int, tokens: int, width: int) -> Tile:
    if tokens < _LEAST_WIDE_TOKENS:
        return _NARROW
    tile = quickest(device, rows, width, {_WIDE: 1, _NARROW: 0.62})[0]
    return replace(tile, group_m=1) if 2 * tokens * width <= _CACHED_BYTES else tile
