"""Tile rules of the adapters' thin GEMMs, tuned on an H200."""

from typing import NamedTuple

from ..runtime.device import Device
from ..runtime.sizes import ceil_div, power_of_two

RANK_UNIT = 16
"""Ranks are padded to a multiple of the smallest K of a 16-bit MMA."""
SUMS = 256
"""How many low-rank values a program adds up from their partial sums."""


class Tile(NamedTuple):
    rows: int
    block: int
    """Columns of the wide matrix."""
    stages: int = 1
    warps: int = 4


SHRINK = Tile(64, 128, stages=3)
PACK = Tile(1, 128)
ADD_DROPPED = Tile(32, 128)
_PROGRAMS_PER_SM = 3


def ranks(columns: int) -> int:
    """How much of an adapter's rank a program takes."""
    return min(64, power_of_two(columns))


def shrink(columns: int) -> Tile:
    """A high rank in fp32 would not leave room for the stages in 99 KiB of shared memory."""
    return SHRINK if columns <= 32 else SHRINK._replace(block=64)


def gradient(columns: int, activation: bool) -> Tile:
    """With an activation it loads two wide matrices, and a high rank then leaves little room."""
    if not activation:
        return Tile(64, 64, stages=4)
    return Tile(128, 64, stages=3) if columns <= 32 else Tile(128, 32, stages=4)


def splits(device: Device, programs: int, width: int) -> int:
    """Split K until the SMs are full, but leave each program a few steps."""
    most = ceil_div(width, 2 * SHRINK.block)
    return max(1, min(most, _PROGRAMS_PER_SM * device.sm_count // programs))
