"""Tile rules of the mixture of experts. They depend on sizes and the device, never on a timing."""

from dataclasses import dataclass, replace

from ..runtime.device import Device
from ..runtime.sizes import ceil_div, power_of_two
from .formats import GROUP
from .specs import Persistent, Product, Quantizer, Streamed, Tile

SELF_ROUTED_SLOTS = 16
"""Up to here the projections route for themselves, which saves a launch. No tile is smaller."""
# Shared memory that a plain kernel needs beside its stages.
_SPARE_BYTES = 8 << 10


@dataclass(frozen=True)
class Load:
    """What the host knows of the routing."""

    rows_per_expert: int
    """If it is even."""
    experts_in_use: int
    item_bytes: int
    """Of the products' operands."""


def projections(
    device: Device, load: Load, up: Product, down: Product, persistent: bool
) -> tuple[Tile, Tile]:
    """They share a table, so they have the same rows. `persistent` is whether Gluon's can run."""
    if persistent and load.rows_per_expert > 4:
        reading = load.rows_per_expert <= 64  # Whether fetching the weights is what takes the time.
        tile = Persistent(
            # Pairs of lines come faster from DRAM, but hold up tiles that share their weights.
            paired=load.rows_per_expert <= 128,
            spare=32 if load.item_bytes == 2 else 0,  # FP8 has no registers left for them.
        )
        programs = min(_programs(load, tile, up), _programs(load, tile, down))
        if programs >= device.multiprocessors // (2 if reading else 5):
            return _persistent_up(tile, load, up), tile
    second = _streamed(device, load, down)
    # DRAM idles between the projections, which counts where they are short.
    early = _programs(load, second, down) <= 4 * device.multiprocessors
    return _streamed(device, load, up), replace(second, early=early)


def _persistent_up(tile: Persistent, load: Load, up: Product) -> Persistent:
    if load.item_bytes == 1:
        return replace(tile, staggered=up.depth >= 4096 and not tile.paired)
    # In a tall band, a tile that runs ahead of those that share its weights slows them all.
    return replace(tile, skipping=load.rows_per_expert < 1024)


def _programs(load: Load, tile: Tile, product: Product) -> int:
    across = ceil_div(product.width * (2 if product.activation else 1), tile.weight_rows)
    return load.experts_in_use * ceil_div(load.rows_per_expert, tile.rows) * across


def _streamed(device: Device, load: Load, product: Product) -> Streamed:
    """Leave room for experts with more than their share, since each tile reads the weights."""
    rows = max(16, power_of_two(2 * load.rows_per_expert))
    if load.item_bytes == 4:
        tile = Streamed(min(rows, 32), 32, 32, stages=3, warps=8)
    elif rows <= 32:
        tile = Streamed(rows, 64, 256 // load.item_bytes, stages=4)
    elif load.item_bytes == 1:  # FP8 has two sums for each result.
        tile = Streamed(64, 128, 128, stages=4, warps=4 if device.capability >= 90 else 8)
    elif rows <= 256:
        tile = Streamed(64, 128, 64, stages=4)
    else:
        tile = Streamed(128, 128, 64, stages=3, warps=8)
    if _programs(load, tile, product) <= device.multiprocessors and tile.weight_rows >= 64:
        # With one program on a multiprocessor, only its own stages cover DRAM's latency.
        step = (256 if tile.rows <= 64 else 128) // load.item_bytes
        tile = replace(tile, weight_rows=64, step=step, stages=6)
    step = min(tile.step, max(32, power_of_two(product.depth)))
    stage_bytes = (tile.rows + tile.weight_rows) * step * load.item_bytes
    room = (device.shared_bytes - _SPARE_BYTES) // stage_bytes
    return replace(tile, step=step, stages=min(tile.stages, room))


def routing_block(slots: int) -> tuple[int, int]:
    """Return the slots and the warps of a program."""
    if slots > 1024:
        return 512, 4
    return max(128, power_of_two(slots)), 4 if slots <= 256 else 8


def combining_block(device: Device, tokens: int, width: int) -> tuple[int, int]:
    """Return the columns and the warps of a program. Each thread takes eight."""
    warps = 4 if tokens * ceil_div(width, 1024) >= 2 * device.multiprocessors else 1
    return 256 * warps, warps


def quantizer(scaling: str, width: int, stride: int) -> tuple[Quantizer, int]:
    """Return the tile and its warps."""
    if scaling == "token":
        segment, block = width, min(power_of_two(width), 16384)
    else:
        segment = block = GROUP if scaling == "group" else 256
    warps = min(max(4, block // 1024), 16)
    return Quantizer(scaling, width, stride, segment, block, max(1, 2048 // block)), warps
