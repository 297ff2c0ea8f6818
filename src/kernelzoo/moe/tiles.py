"""Tile rules of the mixture of experts. They depend on sizes and the device, never on a timing."""

from dataclasses import dataclass, replace

from ..runtime.device import Device
from ..runtime.sizes import ceil_div, power_of_two
from .specs import Gemm, Streamed, Tile, WeightTile

SELF_ROUTED_SLOTS = 16
"""The most slots that the projections can route for themselves. No tile is smaller."""
_FEW_PROGRAMS = 128
# Shared memory that a plain kernel needs beside its stages.
_SPARE_BYTES = 8 << 10


@dataclass(frozen=True)
class Load:
    """What the host knows of the routing."""

    rows_per_expert: int
    """If it is even."""
    experts_in_use: int
    item_bytes: int
    """Of the GEMMs' operands."""


def projections(device: Device, load: Load, up: Gemm, down: Gemm) -> tuple[Streamed, Streamed]:
    """They share a table, so they have the same rows."""
    second = _streamed(device, load, down)
    # DRAM idles between the projections, which counts where they are short.
    early = program_count(load, second, down) <= 4 * device.sm_count
    return _streamed(device, load, up), replace(second, early=early)


def self_routed(load: Load, slots: int, tile: Tile, up: Gemm) -> bool:
    """Whether the projections route for themselves, which saves a launch.

    They then have programs for each slot, and those of an expert's later slots have no work. Where
    there are many such programs, routing first is faster.
    """
    if not isinstance(tile, Streamed) or slots > SELF_ROUTED_SLOTS:
        return False
    return load.rows_per_expert == 1 or program_count(load, tile, up) <= _FEW_PROGRAMS


def program_count(load: Load, tile: Tile, gemm: Gemm) -> int:
    across = ceil_div(gemm.weight_count, tile.weight_rows)
    return load.experts_in_use * ceil_div(load.rows_per_expert, tile.rows) * across


def _streamed(device: Device, load: Load, gemm: Gemm) -> Streamed:
    """Leave room for experts with more than their share, since each tile reads the weights."""
    rows = max(16, power_of_two(2 * load.rows_per_expert))
    if load.item_bytes == 4:
        tile = Streamed(min(rows, 32), 32, 32, stages=3, warps=8)
    elif rows <= 32:
        tile = Streamed(rows, 64, 256 // load.item_bytes, stages=4)
        # An FP8 step waits for its MMA, so it pays to have more weights in each. With a short K a
        # program is mostly start-up, which only the other programs on its SM can hide.
        wide = Streamed(rows, 128, 128 if gemm.k <= 1024 else 256, stages=3)
        if (load.item_bytes, rows) == (1, 16) and program_count(load, wide, gemm) > device.sm_count:
            tile = wide
    elif load.item_bytes == 1:  # FP8 has two accumulators for each result.
        tile = Streamed(64, 128, 128, stages=4, warps=4 if device.capability >= 90 else 8)
    elif rows <= 256:
        tile = Streamed(64, 128, 64, stages=4)
    else:
        tile = Streamed(128, 128, 64, stages=3, warps=8)
    if gemm.backward and tile.rows >= 64:  # Its epilogue holds several values for each result.
        tile = replace(tile, weight_rows=64, warps=8)
    if program_count(load, tile, gemm) <= device.sm_count and tile.weight_rows >= 64:
        # With one program on an SM, only its own stages cover DRAM's latency.
        block_k = (256 if tile.rows <= 64 else 128) // load.item_bytes
        tile = replace(tile, weight_rows=64, block_k=block_k, stages=6)
    block_k = min(tile.block_k, max(32, power_of_two(gemm.k)))
    stage_bytes = (tile.rows + tile.weight_rows) * block_k * load.item_bytes
    room = (device.shared_bytes - _SPARE_BYTES) // stage_bytes
    return replace(tile, block_k=block_k, stages=min(tile.stages, room))


def weight_gradient(load: Load) -> WeightTile:
    if load.item_bytes == 4:
        return WeightTile(32, 32, 32, stages=2)
    # Triton spends about half of the stages on the tokens, which the gather has to wait for.
    return WeightTile(128, 128, 32, stages=5, warps=8)


def routing_block(slots: int) -> tuple[int, int]:
    """Return the slots and the warps of a program."""
    if slots > 1024:
        return 512, 4
    return max(128, power_of_two(slots)), 4 if slots <= 256 else 8


def combining_block(device: Device, tokens: int, width: int) -> tuple[int, int]:
    """Return the columns and the warps of a program. Each thread takes eight."""
    warps = 4 if tokens * ceil_div(width, 1024) >= 2 * device.sm_count else 1
    return 256 * warps, warps
