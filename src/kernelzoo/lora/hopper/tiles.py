"""Tile rules of the sm_90 kernels. A rule returns None where cuBLAS measures faster."""

from collections.abc import Sequence
from dataclasses import replace

from ...mlp.hopper.tiles import quickest
from ...runtime.device import Device
from ...runtime.hopper.pipeline_launch import Tile

_COSTS = {
    Tile(256, 32, stages=4, slots=3): 1,
    Tile(192, 32, stages=5, slots=3): 0.77,
    Tile(128, 32, stages=6, slots=3): 0.55,
    Tile(64, 32, stages=8, slots=2): 0.38,
}


def summed(device: Device, rows: int, ks: Sequence[int], width: int) -> Tile | None:
    costs = _COSTS | {replace(tile, cluster=2): 0.97 * cost for tile, cost in _COSTS.items()}
    return quickest(device, rows, width, costs)[0]


def gated(device: Device, rows: int, k: int, width: int) -> Tile | None:
    full, half = Tile(128, 32, stages=4, slots=4), Tile(64, 64, stages=6, slots=2)
    return quickest(device, rows, width, {full: 1, half: 0.52})[0]


def gated_backward(device: Device, rows: int, k: int, width: int) -> Tile | None:
    costs = {Tile(128, 32, stages=5, slots=4): 0.55, Tile(192, 32, stages=4, slots=4): 0.76}
    if k > 1536:
        costs[Tile(256, 32, stages=4, slots=2)] = 1
    return quickest(device, rows, width, costs)[0]
