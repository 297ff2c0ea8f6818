"""Tile rules of the norms. They depend on sizes and the device, never on a timing."""

from dataclasses import dataclass

from ..runtime.device import Device
from ..runtime.sizes import ceil_div, power_of_two

# The widest row that one program holds in registers; wider rows are cut into blocks.
_WIDEST_FORWARD = 32768
_WIDEST_BACKWARD = 8192
# The widest row whose share of the weight's gradient one program holds, if it reads the row twice.
_WIDEST_REREAD = 24576
WIDE_BLOCK = 4096
WIDE_WARPS = 8

# About what memory delivers between two launches. More only competes with the kernel before.
_PREFETCH_BYTES = 4 << 20
# Beyond this, most programs start long after the wait, and the prefetch has to keep moving.
_STREAMING_BYTES = 48 << 20
# How far ahead it then keeps, unless rows are so wide that all of those are being read already.
_AHEAD_BYTES, _AHEAD_WIDTH = 2 << 20, 8192
# The least that a warp then loads.
_WARP_BYTES = 1024


@dataclass(frozen=True)
class Tile:
    rows: int
    block: int
    warps: int
    stages: int = 1
    whole_rows: bool = False
    """Whether one program takes all the blocks of a row, in turn."""

    def blocks(self, width: int) -> int:
        return ceil_div(width, self.block)

    def row_tiles(self, rows: int) -> int:
        return ceil_div(rows, self.rows)


def _clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def forward(device: Device, rows: int, width: int, row_bytes: int, fp64: bool) -> Tile:
    """`row_bytes` is what one row takes in all the inputs together."""
    if width > _WIDEST_FORWARD // (2 if fp64 else 1):
        return Tile(1, WIDE_BLOCK, WIDE_WARPS)
    block = power_of_two(width)
    if rows <= (3 if block >= 8192 else 2) * device.sm_count:
        # The card is mostly idle, so spread each row thinly for the shortest chain of instructions.
        return Tile(1, block, _clamp(block // 512, _clamp(block // 128, 1, 4), 32))
    if block > 1024 and streams(rows, row_bytes):
        # An SM holds 64 warps, which keep memory busy only if each has enough of a row to load.
        filled = power_of_two(row_bytes // _WARP_BYTES + 1) // 2
        return Tile(1, block, _clamp(min(block // 256, filled), 4, 32))
    if block > 1024:
        # Fewer, fuller threads let more rows be in flight on each SM.
        return Tile(1, block, _clamp(block // 1024, 4, 32))
    # Narrow rows are bound by how fast programs start, so each takes several.
    most = _clamp(2048 // block, 2, 32) if block <= 128 else max(2, 1024 // block)
    tile_rows = min(most, power_of_two(ceil_div(rows, 2 * device.sm_count)))
    return Tile(tile_rows, block, _clamp(tile_rows * block // 32, 1, min(tile_rows, 4)))


def streams(rows: int, row_bytes: int) -> bool:
    return rows * row_bytes > _STREAMING_BYTES


def prefetched_rows(rows: int, width: int, row_bytes: int) -> int:
    """Return how many of the first rows the forward pass asks for before it waits."""
    near = streams(rows, row_bytes) and width <= _AHEAD_WIDTH
    return min(rows, (_AHEAD_BYTES if near else _PREFETCH_BYTES) // row_bytes)


def backward(
    device: Device, rows: int, width: int, column_bytes: int, fp64: bool
) -> tuple[Tile, int]:
    """Return the tile, and how many programs share the rows.

    `column_bytes` is what one column of one row takes in all the inputs together.
    """
    wide = width > _WIDEST_BACKWARD // (2 if fp64 else 1)
    if wide and width <= _WIDEST_REREAD and width % 8 == 0 and not fp64:
        tile = Tile(1, 8192, warps=32 if width <= 16384 else 16, whole_rows=True)
        return tile, min(rows, device.sm_count)
    block = WIDE_BLOCK if wide else power_of_two(width)
    # Without vector loads, every element needs its own address in registers.
    per_warp = 512 if width % 4 == 0 else 256
    tile_rows = _clamp(8 * per_warp // block, 1, 32)
    warps = _clamp(tile_rows * block // per_warp, 1, 16)
    # A third stage keeps a load in flight across the reduction's barriers, and takes two tiles
    # of shared memory.
    fits = 2 * tile_rows * block * column_bytes + 2048 <= device.shared_bytes
    tile = Tile(tile_rows, block, warps, stages=3 if fits else 2)
    # At about 128 registers a thread, 16 warps fill an SM. A second wave would only
    # add partial sums.
    resident = device.sm_count * (16 // warps)
    return tile, _clamp(resident // tile.blocks(width), 1, tile.row_tiles(rows))


def weight_grad(parts: int) -> Tile:
    """Narrow blocks, so that even one row of weights occupies the whole card."""
    return Tile(rows=512 if parts > 256 else 256 if parts > 32 else 32, block=16, warps=4)
