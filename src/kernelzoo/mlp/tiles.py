"""Tile rules of the gated MLP. They depend on sizes and the device, never on a timing.

Each product is [rows, depth] by [depth, width]. A rule returns None where cuBLAS, with the
elementwise kernel after it, measures faster than a fused kernel.
"""

from dataclasses import dataclass, replace

from ..runtime.device import Device
from ..runtime.sizes import ceil_div, power_of_two

_DECODE_ROWS = 64
# Weights up to this size are asked into L2 while the kernel before drains. More measures slower.
_PREFETCH_BYTES = 12 << 20
# A pass that keeps nothing goes in pieces from this many hidden values on. Each piece adds about
# 10 microseconds of starting and draining kernels, so there are only two until they are large.
_SPLIT_VALUES = 20 << 20
_PIECE_VALUES = 64 << 20


@dataclass(frozen=True)
class Elementwise:
    rows: int
    block: int
    warps: int = 4


@dataclass(frozen=True)
class Decode:
    """A tile for few tokens, where fetching the weights is all that takes time."""

    rows: int
    columns: int
    """Any number for the gate and up projections, and a power of two for the down projection."""
    step: int
    stages: int
    split: int = 1
    prefetch: bool = False
    warps: int = 4

    def programs(self, rows: int, width: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(width, self.columns)


@dataclass(frozen=True)
class Persistent:
    """A tile of `runtime.pipeline`, which finishes `part` columns at a time."""

    columns: int
    part: int
    stages: int
    band: int = 8
    """How many row tiles run side by side."""
    slots: int = 2
    """In the backward pass, how many parts of the projections a warp group has room for."""
    rows: int = 128

    def count(self, rows: int, width: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(width, self.columns)


def elementwise(width: int, item_bytes: int) -> Elementwise:
    """Each thread takes 16 bytes of each operand, from one row where that leaves none idle."""
    whole = 2048 // item_bytes
    block = whole if width % whole == 0 else min(power_of_two(width), 512)
    return Elementwise(whole // block, block)


def pieces(device: Device, rows: int, width: int) -> list[int]:
    """The numbers of rows that take turns in one buffer of hidden values."""
    # With any multiple of four column tiles, this many rows fill whole waves.
    unit = Persistent.rows * max(1, device.multiprocessors // 4)
    if rows * width < _SPLIT_VALUES or rows < 1.75 * unit:
        return [rows]
    size = unit * min(round(rows / (2 * unit)), ceil_div(_PIECE_VALUES, unit * width))
    full = max(1, round(rows / size) - 1)
    return [size] * full + [rows - size * full]


def projection(device: Device, rows: int, depth: int, width: int) -> Decode | Persistent | None:
    """The gate and up projections with the activation."""
    if rows <= _DECODE_ROWS:
        tile = _decode_projection(device, rows, depth, width)
        return _fitted(device, tile, depth, width, weights=2)
    return _persistent_projection(device, rows, depth, width) if device.warp_groups else None


def _decode_projection(device: Device, rows: int, depth: int, width: int) -> Decode:
    """Give each multiprocessor a whole number of programs, with stages that just fill it.

    Programs start wherever there is room, so with room to spare they spread unevenly.
    """

    def columns_each(programs: int) -> int:
        return ceil_div(width, programs * device.multiprocessors)

    waves = ceil_div(width, 32 * device.multiprocessors)
    if rows <= 16:
        if waves in (3, 5):
            return Decode(16, columns_each(waves), 128, stages=4 if waves == 3 else 3)
        return Decode(16, 32, 256, stages=4 if waves == 1 and depth > 2048 else 3)
    # 64 rows make it a warp group's product, which is the faster even with most of them empty.
    if waves == 1:
        return Decode(64, 16 if columns_each(1) <= 16 else 32, 128, stages=4)
    if waves == 2:
        return Decode(64, 64, 64, stages=5)
    # A multiple of four. With narrower stores, ptxas can serialise the products.
    columns = 4 * ceil_div(columns_each(3 if waves == 3 else ceil_div(waves, 2)), 4)
    return Decode(64, columns, 64, stages=3 if waves in (5, 6) else 4)


def _persistent_projection(device: Device, rows: int, depth: int, width: int) -> Persistent | None:
    full, half = Persistent(128, 64, stages=4), Persistent(64, 32, stages=6)
    tile, waves = _fewer_waves(device, rows, width, full, half, half_cost=0.52)
    # A fit to timings, in the time that a wave of full tiles takes for a depth of one. cuBLAS has
    # tiles for any size, so it wastes no part of a wave. It pays for fetching the weights, as if
    # for 64 more rows; for storing and rereading both projections; and for two more launches.
    even_waves = (rows + 64) * width / (full.rows * full.columns * device.multiprocessors)
    return tile if waves * depth <= even_waves * (depth + 300) + 450 else None


def down(device: Device, rows: int, depth: int, width: int) -> Decode | None:
    """The down projection. It has few columns and a long depth, so warps split the depth."""
    # Its gain is the prefetch, which more programs or larger weights than these undo.
    if rows <= 16:
        tile = Decode(16, 8, 256, stages=4, split=4)
        most_programs, most_bytes = device.multiprocessors, _PREFETCH_BYTES
    elif rows <= 128:
        tile = Decode(16, 16, 128, stages=4, split=4)
        most_programs, most_bytes = 2 * device.multiprocessors, _PREFETCH_BYTES // 2
    else:
        return None
    if tile.programs(rows, width) > most_programs or 2 * depth * width > most_bytes:
        return None
    return _fitted(device, tile, depth, width, weights=1)


def projection_backward(device: Device, rows: int, depth: int, width: int) -> Persistent | None:
    """The hidden values' gradient with the activation's derivative."""
    # Its gain is memory traffic saved, and a small problem's stays in L2 anyway.
    if not device.warp_groups or rows < 1024 or rows * width < 6 << 20:
        return None
    wide, narrow = Persistent(256, 32, stages=4, slots=2), Persistent(128, 64, stages=6, slots=1)
    if depth <= 1536:  # That leaves too few steps to hide a wide tile's parts between.
        return narrow
    return _fewer_waves(device, rows, width, wide, narrow, half_cost=0.55)[0]


def _fewer_waves(
    device: Device, rows: int, width: int, full: Persistent, half: Persistent, half_cost: float
) -> tuple[Persistent, float]:
    """Return the quicker tile, and its time in waves of full ones."""
    full_waves, half_waves = (
        ceil_div(tile.count(rows, width), device.multiprocessors) for tile in (full, half)
    )
    return min((full, full_waves), (half, half_cost * half_waves), key=lambda pair: pair[1])


def _fitted(device: Device, tile: Decode, depth: int, width: int, weights: int) -> Decode:
    """Shorten the step to the depth, and the pipeline to the device's shared memory."""
    step = min(tile.step, max(32, power_of_two(ceil_div(depth, tile.split))))
    stage_bytes = 2 * (tile.rows + weights * power_of_two(tile.columns)) * tile.split * step
    return replace(
        tile,
        step=step,
        stages=min(tile.stages, device.shared_bytes // stage_bytes),
        prefetch=2 * weights * depth * width <= _PREFETCH_BYTES,
    )
