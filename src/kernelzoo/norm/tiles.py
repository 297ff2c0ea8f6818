"""Tile rules of the norms. They depend on sizes and the device, never on a timing."""

from dataclasses import dataclass

from ..runtime.device import Device

# The widest row that one program holds in registers; wider rows are cut into blocks.
_WIDEST_FORWARD = 32768
_WIDEST_BACKWARD = 8192
WIDE_BLOCK = 4096
WIDE_WARPS = 8


@dataclass(frozen=True)
class Tile:
    rows: int
    block: int
    warps: int
    prefetch: bool = False
    stages: int = 1

    def blocks(self, width: int) -> int:
        return -(-width // self.block)

    def row_tiles(self, rows: int) -> int:
        return -(-rows // self.rows)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def forward(device: Device, rows: int, width: int, fp64: bool) -> Tile:
    if width > _WIDEST_FORWARD // (2 if fp64 else 1):
        return Tile(1, WIDE_BLOCK, WIDE_WARPS)
    block = _power_of_two(width)
    tile_rows = _clamp(1024 // block, 1, 32) if rows > 8 * device.multiprocessors else 1
    return Tile(tile_rows, block, _clamp(tile_rows * block // 512, 1, 32), device.dependent_launch)


def backward(device: Device, rows: int, width: int, fp64: bool) -> tuple[Tile, int]:
    """Return the tile, and how many programs share the rows."""
    if width > _WIDEST_BACKWARD // (2 if fp64 else 1):
        tile = Tile(1, WIDE_BLOCK, WIDE_WARPS)
        return tile, _clamp(4 * device.multiprocessors // tile.blocks(width), 1, rows)
    block = _power_of_two(width)
    tile_rows = _clamp(4096 // block, 1, 32)
    tile = Tile(
        tile_rows, block, _clamp(tile_rows * block // 512, 1, 16), device.dependent_launch, 2
    )
    return tile, min(2 * device.multiprocessors, tile.row_tiles(rows))


def weight_grad(parts: int, width: int) -> Tile:
    return Tile(rows=256 if parts > 32 else 32, block=32, warps=8 if parts > 32 else 2)
