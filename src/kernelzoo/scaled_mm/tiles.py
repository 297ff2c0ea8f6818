"""Tile rules of the plain kernels. They depend on sizes and the device, never on a timing."""

from dataclasses import dataclass, replace

from ..moe.formats import GROUP
from ..moe.specs import Gemm
from ..runtime.device import Device
from ..runtime.sizes import ceil_div, power_of_two

FEW_TOKENS = 64
"""Up to here, reading the weights is what takes the time."""
SHORT_K = 4096
"""Up to here, smaller tiles cost less than the launch that adds up a split K."""
_PROMOTION_K = 512
"""Without blocks, the tensor cores' accumulators are added to fp32 ones after this much of K."""
_SPARE_BYTES = 12 << 10
"""Shared memory that a kernel needs beside its stages."""
# Each split writes fp32 results, and reads them again. So it has at least this much of K.
_SPLIT_K = 1024


@dataclass(frozen=True)
class Streamed:
    channels: int
    """Rows of weights. With an activation, half are of the gate."""
    tokens: int
    fold: int = 1
    """See `fp8.kernels`."""
    block_k: int = 128
    stages: int = 4
    warps: int = 4
    splits: int = 1
    """How many programs share a tile by split-K."""
    promote_every: int = 1
    """K steps between promotions of the accumulators."""
    quantizes: bool = False
    """Whether it quantises x as it reads it."""
    requantizes: bool = False
    """Whether it quantises its results, which are then one group."""

    def count(self, gemm: Gemm, rows: int) -> int:
        return ceil_div(rows, self.tokens) * ceil_div(gemm.weight_count, self.channels)


def pick(device: Device, gemm: Gemm, rows: int, x_bytes: int, in_groups: bool) -> Streamed:
    """`x_bytes` is the size of an element, or 0 if x is quantised already.

    `in_groups` says that the results are wanted in FP8, with a scale for each group.
    """
    if rows <= 16:
        # Without blocks, each program has to find a token's amax before it can start.
        tile = _decoding(device, gemm, rows, x_bytes > 0 and (gemm.blocks or rows == 1), in_groups)
    else:
        tile = _batched(device, gemm, rows)
    step = tile.fold * tile.block_k
    stage_bytes = (tile.channels + tile.tokens * (x_bytes if tile.quantizes else 1)) * step
    return replace(
        tile,
        stages=max(2, min(tile.stages, (device.shared_bytes - _SPARE_BYTES) // stage_bytes)),
        promote_every=max(1, _PROMOTION_K // tile.block_k),
    )


def _fills(device: Device, tile: Streamed, gemm: Gemm, rows: int, share: float = 0.9) -> bool:
    return tile.count(gemm, rows) >= share * device.sm_count


def _decoding(
    device: Device, gemm: Gemm, rows: int, may_quantize: bool, in_groups: bool
) -> Streamed:
    """Every program quantises x anew, which is cheap only beside many more rows of weights.

    Triton 3.6 uses `wgmma` only where a folded tile has 64 rows of weights and 16 tokens.
    """
    grouped = Streamed(2 * GROUP, 16, stages=5, warps=8, quantizes=may_quantize, requantizes=True)
    if in_groups and _fills(device, grouped, gemm, rows, 0.75):
        return grouped
    wide = Streamed(128, 16, quantizes=True) if may_quantize else Streamed(128, 16, 1, 256, 3)
    if _fills(device, wide, gemm, rows):
        return wide
    tokens = power_of_two(rows)
    for tile in (Streamed(64, 16, 1, 256, 5), Streamed(32, max(8, tokens), 2, 256, 4)):
        if _fills(device, tile, gemm, rows, 0.7):
            # A CTA that has its SM to itself needs more bytes in flight.
            alone = tile.count(gemm, rows) <= device.sm_count and device.capability >= 90
            return replace(tile, block_k=512 // tile.fold, stages=4 * tile.fold) if alone else tile
    return Streamed(16, max(4, tokens), fold=4, block_k=256, stages=3)


def _batched(device: Device, gemm: Gemm, rows: int) -> Streamed:
    """Where tiles are few, split a long K rather than shrink them. Small ones reread x from L2."""
    tokens = min(power_of_two(rows), 128 if device.capability >= 90 else 64)
    tile = Streamed(128, tokens, warps=8 if tokens >= 64 else 4)
    most_splits = 1 if gemm.activation or gemm.k <= SHORT_K else min(8, gemm.k // _SPLIT_K)
    for fewer in (64, 32, 16):
        if not _fills(device, tile, gemm, rows, 0.7 / most_splits):
            tile = Streamed(64, min(tokens, fewer), block_k=256, stages=5)
    return replace(tile, splits=min(most_splits, max(1, device.sm_count // tile.count(gemm, rows))))
