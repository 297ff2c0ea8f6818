"""Tile rules of the sm_90 kernels, fitted to timings on an H200, and under load on an H100."""

from collections.abc import Sequence
from dataclasses import replace

from ...mlp.hopper.tiles import FULL_PROJECTION, HALF_PROJECTION, backward_tile, quickest
from ...runtime.device import Device
from ...runtime.hopper.pipeline_launch import TILE_ROWS, Tile

_WIDEST = Tile(256, 32, stages=4, slots=3, group_m=16)
_WAVE_COSTS = {
    _WIDEST: 1,
    Tile(192, 32, stages=5, slots=3): 0.77,
    Tile(128, 32, stages=6, slots=3): 0.52,
    Tile(64, 32, stages=8, slots=2): 0.4,
}
_LEAST_PAIRED_K, _LEAST_PAIRED_WAVES = 4096, 6
_MICROSECONDS_PER_K = 0.0108
"""Of a wave of the widest tiles."""
# Up to so many tokens a step waits for the host, which spends so much more on a cuBLAS call.
_HOST_BOUND_TOKENS, _BLAS_HOST_MICROSECONDS = 1024, 15


def summed(device: Device, rows: int, ks: Sequence[int], width: int, tokens: int) -> Tile | None:
    """Return None where cuBLAS is quicker, although it takes a call for each term."""
    tile, waves = quickest(device, rows, width, _WAVE_COSTS)
    # cuBLAS wastes little of a wave. It pays for fetching the weights as if for 64 more rows.
    even_waves = 1.03 * (rows + 64) * width / (TILE_ROWS * _WIDEST.columns * device.sm_count)
    lost = (waves - even_waves) * sum(ks) * _MICROSECONDS_PER_K
    saved = (len(ks) - 1) * (3 + 1.1e-6 * rows * width)  # Each later term rereads the sum.
    if tokens <= _HOST_BOUND_TOKENS:
        saved += len(ks) * _BLAS_HOST_MICROSECONDS
    return tile if lost <= saved else None


def gated(device: Device, rows: int, k: int, width: int) -> Tile:
    tile = quickest(device, rows, width, {FULL_PROJECTION: 1, HALF_PROJECTION: 0.56})[0]
    return _paired(device, tile, rows, k, width)


def gated_backward(device: Device, rows: int, k: int, width: int) -> Tile:
    return _paired(device, backward_tile(device, rows, k, width), rows, k, width)


def _paired(device: Device, tile: Tile, rows: int, k: int, width: int) -> Tile:
    """Multicast saves power. A short K leaves two CTAs waiting for each other's epilogues."""
    paired, waves = replace(tile, cluster=2), tile.waves(device, rows, width)
    pays = (
        k >= _LEAST_PAIRED_K and _LEAST_PAIRED_WAVES <= paired.waves(device, rows, width) <= waves
    )
    return paired if pays else tile
