"""Tile rules of the sm_90 kernels. A rule returns None where cuBLAS measures faster."""

from dataclasses import dataclass

from ...runtime.device import Device
from ...runtime.sizes import ceil_div


@dataclass(frozen=True)
class Persistent:
    """A tile of `gemm_pipeline`, whose epilogue takes `part` columns at a time."""

    columns: int
    part: int
    stages: int
    group_m: int = 8
    """How many row tiles run side by side."""
    slots: int = 2
    """In the backward pass, how many parts of the projections a warp group has room for."""
    rows: int = 128

    def count(self, rows: int, width: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(width, self.columns)


def projection(device: Device, rows: int, k: int, width: int) -> Persistent | None:
    full, half = Persistent(128, 64, stages=4), Persistent(64, 32, stages=6)
    tile, waves = _fewer_waves(device, rows, width, full, half, half_cost=0.52)
    # A fit to timings. Its unit is the time of one wave of full tiles with K = 1. cuBLAS has tiles
    # for any size, so it wastes no part of a wave. It pays for fetching the weights, as if for 64
    # more rows; for storing and rereading both projections; and for two more launches.
    even_waves = (rows + 64) * width / (full.rows * full.columns * device.sm_count)
    return tile if waves * k <= even_waves * (k + 300) + 450 else None


def projection_backward(device: Device, rows: int, k: int, width: int) -> Persistent | None:
    """The hidden values' gradient with the activation's derivative."""
    # Its gain is memory traffic saved, and a small problem's stays in L2 anyway.
    if rows < 1024 or rows * width < 6 << 20:
        return None
    wide, narrow = Persistent(256, 32, stages=4, slots=2), Persistent(128, 64, stages=6, slots=1)
    if k <= 1536:  # Too few K steps to hide a wide tile's epilogue between.
        return narrow
    return _fewer_waves(device, rows, width, wide, narrow, half_cost=0.55)[0]


def _fewer_waves(
    device: Device, rows: int, width: int, full: Persistent, half: Persistent, half_cost: float
) -> tuple[Persistent, float]:
    """Return the quicker tile, and its time in waves of full ones."""
    full_waves, half_waves = (
        ceil_div(tile.count(rows, width), device.sm_count) for tile in (full, half)
    )
    return min((full, full_waves), (half, half_cost * half_waves), key=lambda pair: pair[1])
