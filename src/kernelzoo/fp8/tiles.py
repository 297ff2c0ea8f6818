"""Tile rules of the FP8 feed-forward block. They depend on sizes and the device, never on a timing.

The constants are fits to timings on the H100 and H200, at widths of 256 to 16,384.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Protocol

from ..runtime.device import Device
from ..runtime.sizes import ceil_div, power_of_two

# Hopper's FP8 tensor cores keep about 14 bits of an accumulator, so it is promoted (added to an
# fp32 one, and cleared) after this much of K. Each promotion stalls the MMAs, so the largest tiles
# do it less often.
_PROMOTION_K, LARGE_PROMOTION_K = 512, 1024
# Weights up to this size are prefetched into L2 during the kernel before.
_PREFETCH_BYTES = 12 << 20


class GemmShape(NamedTuple):
    """[rows, K] by [K, width]."""

    rows: int
    k: int
    width: int

    def tiles(self, tokens: int, channels: int) -> int:
        return ceil_div(self.rows, tokens) * ceil_div(self.width, channels)


@dataclass(frozen=True)
class Streamed:
    """A tile of `kernels`, which loops over K."""

    can_quantize: ClassVar[bool] = True
    channels: int
    tokens: int
    fold: int = 1
    block_k: int = 128
    stages: int = 4
    warps: int = 4
    promote_every: int = 0
    """K steps between promotions of the accumulators, or 0 for none."""
    prefetch: bool = False


class Tile(Protocol):
    """`Streamed`, or a tile of an architecture's own kernels."""

    can_quantize: ClassVar[bool]
    """Whether its up projection takes x's inverse scale, to quantise x as it reads it."""


class Tiles(NamedTuple):
    up: Tile
    down: Tile
    quantizes_first: bool
    """Whether x gets a kernel of its own, instead of being quantised by each program reading it."""


def block(device: Device, up: GemmShape, down: GemmShape, x_bytes: int) -> Tiles:
    """`x_bytes` is the size of an element. A GEMM can quantise those of two bytes itself."""
    fuses = x_bytes == 2 and up.rows <= 256
    return Tiles(streamed(device, up, fuses), streamed(device, down), x_bytes > 1 and not fuses)


_LARGEST_FIRST = (
    Streamed(128, 128, warps=8),
    Streamed(128, 64),
    Streamed(64, 64, stages=6),
    Streamed(64, 32, stages=8),
    Streamed(64, 16, block_k=256, stages=5),
    Streamed(32, 16, fold=2, block_k=256),
    Streamed(16, 16, fold=4),
)


def streamed(device: Device, sizes: GemmShape, quantizing: bool = False) -> Streamed:
    """Take the largest tile that keeps nearly every SM busy."""
    tokens = power_of_two(max(sizes.rows, 1))
    for tile in _LARGEST_FIRST:
        count = sizes.tiles(tile.tokens, tile.channels)
        if tile.tokens <= max(tokens, 16) and count >= 0.9 * device.sm_count:
            break
    tile = replace(tile, tokens=min(tile.tokens, max(tokens, 16 // tile.fold)))
    promotion_k = LARGE_PROMOTION_K if tile.tokens == 128 else _PROMOTION_K
    if sizes.k > promotion_k * tile.fold:
        tile = replace(tile, promote_every=promotion_k // tile.block_k)
    elif tile.tokens == 128 and count > device.sm_count:
        # Without promotion two programs fit on an SM, and each multiplies during the other's
        # epilogue.
        tile = replace(tile, stages=3)
    token_bytes = 4 if quantizing else 1  # A value and its inverse scale.
    stage_bytes = (tile.channels + token_bytes * tile.tokens) * tile.fold * tile.block_k
    return replace(
        tile,
        stages=min(tile.stages, device.shared_bytes // stage_bytes),
        prefetch=sizes.k * sizes.width <= _PREFETCH_BYTES,
    )
