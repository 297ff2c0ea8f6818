"""Tile rules of the sm_90 kernels. A rule returns None where cuBLAS measures faster."""

from ...runtime.device import Device
from ...runtime.hopper.pipeline_launch import TILE_ROWS, Tile

FULL_PROJECTION = Tile(128, 32, stages=4, slots=4)
HALF_PROJECTION = Tile(64, 64, stages=6, slots=2)

# With fewer waves, two CTAs that wait for each other lose more than their shared loads save.
_MULTICAST_WAVES = 8
# So much of x stays in L2 while the weights stream past it.
_GROUP_BYTES = 12 << 20
# cuBLAS has tiles for any size. Ours is level with it only where its waves are this full.
_LEAST_FILL = 0.94


def projection(device: Device, rows: int, k: int, width: int, keep: bool) -> Tile | None:
    tile, waves = quickest(device, rows, width, {FULL_PROJECTION: 1, HALF_PROJECTION: 0.52})
    # A fit to timings. Its unit is the time of one wave of full tiles with K = 1. cuBLAS wastes no
    # part of a wave. It pays for fetching the weights, as if for 64 more rows; for storing and
    # rereading both projections; and for two more launches.
    even_waves = (rows + 64) * width / (TILE_ROWS * FULL_PROJECTION.columns * device.sm_count)
    if waves * k > even_waves * (k + 300) + 450:
        return None
    group_m = 32 if rows * k * 2 <= _GROUP_BYTES else 8
    paired = Tile(128, 64, stages=4, slots=2, cluster=2, group_m=group_m)
    # Its wider parts leave too few registers to store the projections too.
    pays = not keep and _MULTICAST_WAVES <= paired.waves(device, rows, width) <= waves
    return paired if pays else tile


def down(device: Device, rows: int, k: int, width: int) -> Tile | None:
    """Its gain is the few microseconds that PDL saves, which only a short GEMM shows."""
    tile = Tile(192, 64, stages=4, slots=4, cluster=2)
    short = k * tile.waves(device, rows, width) <= 8192
    return tile if short and _fills_its_waves(device, tile, rows, width) else None


def input_gradient(device: Device, rows: int, k: int, width: int) -> Tile | None:
    tile = Tile(192, 32, stages=5, slots=3, cluster=2)
    return tile if _fills_its_waves(device, tile, rows, width) else None


def projection_backward(device: Device, rows: int, k: int, width: int) -> Tile | None:
    """The hidden values' gradient with the activation's derivative."""
    # Its gain is memory traffic saved, and a small problem's stays in L2 anyway.
    if rows < 1024 or rows * width < 3 << 20:
        return None
    return backward_tile(device, rows, k, width)


def backward_tile(device: Device, rows: int, k: int, width: int) -> Tile:
    costs = {Tile(128, 32, stages=5, slots=4): 0.55, Tile(192, 32, stages=4, slots=4): 0.76}
    if k > 1536:  # With fewer K steps, the two slots that it has room for hold it up.
        costs[Tile(256, 32, stages=4, slots=2)] = 1
    return quickest(device, rows, width, costs)[0]


def _fills_its_waves(device: Device, tile: Tile, rows: int, width: int) -> bool:
    room = tile.waves(device, rows, width) * device.sm_count * TILE_ROWS * tile.columns
    return rows * width >= _LEAST_FILL * room


def quickest(device: Device, rows: int, width: int, costs: dict[Tile, float]) -> tuple[Tile, float]:
    """From the time of a wave of each tile, to the quickest tile and the time of all its waves."""
    times = {tile: cost * tile.waves(device, rows, width) for tile, cost in costs.items()}
    return min(times.items(), key=lambda pair: pair[1])
