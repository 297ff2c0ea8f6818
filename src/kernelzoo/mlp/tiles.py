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
# A wave of tiles of half the width takes this share of the time of a wave of full ones.
_HALF_TILE_COST = 0.55
# Storing both projections and reading them back takes as long as this much more depth would.
_UNFUSED_DEPTH = 400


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
    """Each thread takes 16 bytes of each operand."""
    block = min(power_of_two(width), 512)
    return Elementwise(2048 // item_bytes // block, block)


def projection(device: Device, rows: int, depth: int, width: int) -> Decode | Persistent | None:
    """The gate and up projections with the activation."""
    if rows > _DECODE_ROWS:
        return _persistent_projection(device, rows, depth, width) if device.warp_groups else None
    waves = ceil_div(width, 32) / device.multiprocessors
    if rows <= 16:
        # Longer steps read memory better, but only two programs then fit on a multiprocessor.
        tile = Decode(16, 32, 128 if 2 < waves <= 3 else 256, stages=3)
    elif waves <= 1:
        tile = Decode(32 if rows <= 32 else 64, 32, 128, stages=4)
    elif waves <= 2:
        tile = Decode(64, 64, 64, stages=5)
    else:
        return None
    return _fitted(device, tile, depth, width, weights=2)


def _persistent_projection(device: Device, rows: int, depth: int, width: int) -> Persistent | None:
    full, half = Persistent(128, 64, stages=4), Persistent(64, 32, stages=6)
    # cuBLAS has tiles for any number of rows, and on a deep product that outweighs fusing.
    padding = ceil_div(rows, full.rows) * full.rows / rows
    if half.count(rows, width) > device.multiprocessors and padding > 1 + _UNFUSED_DEPTH / depth:
        return None
    return _fewer_waves(device, rows, width, full, half)


def down(device: Device, rows: int, depth: int, width: int) -> Decode | None:
    """The down projection. It has few columns and a long depth, so warps split the depth."""
    if rows <= 16:
        tile = Decode(16, 8, 256, stages=4, split=4)
    else:
        tile = Decode(16, 16, 128, stages=4, split=4)
    tile = _fitted(device, tile, depth, width, weights=1)
    # Its gain is the prefetch. More programs than multiprocessors start early on too few of them.
    fits = rows <= 32 and tile.programs(rows, width) <= device.multiprocessors
    return tile if fits and tile.prefetch else None


def projection_backward(device: Device, rows: int, depth: int, width: int) -> Persistent | None:
    """The hidden values' gradient with the activation's derivative."""
    # Its gain is memory traffic saved, and a small problem's stays in L2 anyway.
    if not device.warp_groups or rows < 1024 or rows * width < 6 << 20:
        return None
    wide, narrow = Persistent(256, 32, stages=4, slots=2), Persistent(128, 64, stages=6, slots=1)
    # A short depth leaves too few steps to hide a wide tile's parts between.
    return narrow if depth <= 1536 else _fewer_waves(device, rows, width, wide, narrow)


def _fewer_waves(
    device: Device, rows: int, width: int, full: Persistent, half: Persistent
) -> Persistent:
    full_waves, half_waves = (
        ceil_div(tile.count(rows, width), device.multiprocessors) for tile in (full, half)
    )
    return half if _HALF_TILE_COST * half_waves < full_waves else full


def _fitted(device: Device, tile: Decode, depth: int, width: int, weights: int) -> Decode:
    """Shorten the step to the depth, and the pipeline to the device's shared memory."""
    step = min(tile.step, max(32, power_of_two(ceil_div(depth, tile.split))))
    stage_bytes = 2 * (tile.rows + weights * tile.columns) * tile.split * step
    return replace(
        tile,
        step=step,
        stages=min(tile.stages, device.shared_bytes // stage_bytes),
        prefetch=2 * weights * depth * width <= _PREFETCH_BYTES,
    )
