"""Tile rules of the plain kernels. They depend on sizes and the device, never on a timing.

The constants are carried over from `fp8.tiles` and `moe.tiles`. They have not been fitted to these
kernels.
"""

from dataclasses import dataclass, replace

from ..moe.formats import GROUP
from ..moe.specs import Gemm
from ..runtime.device import Device
from ..runtime.sizes import ceil_div, power_of_two

FEW_TOKENS = 64
"""Up to here, reading the weights is what takes the time."""
_PROMOTION_K = 512
"""Without blocks, the tensor cores' accumulators are added to fp32 ones after this much of K."""
_PREFETCH_BYTES = 8 << 20
"""Of the weights, asked for while the kernel before is finishing."""
_SPARE_BYTES = 12 << 10
"""Shared memory that a kernel needs beside its stages."""
# Each split writes fp32 results, and reads them again. So it has at least this much of K.
_SPLIT_K = 1024
# In a narrow tile the quantising of a step cannot hide behind its loads for longer than this.
_QUANTIZING_K = 8192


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
    prefetch: int = 0
    """How many bytes of each row of weights."""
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
        prefetch=min(gemm.k, _PREFETCH_BYTES // (gemm.weight_count * tile.splits) // 128 * 128),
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
    if may_quantize and rows <= 4 and gemm.k <= _QUANTIZING_K:
        tile = Streamed(32, 4, fold=4, stages=5, warps=8, quantizes=True)
        return tile if _fills(device, tile, gemm, rows) else replace(tile, channels=16, warps=4)
    tokens = power_of_two(rows)
    for tile in (Streamed(64, 16, 1, 256, 5), Streamed(32, max(8, tokens), 2, 128, 8)):
        if _fills(device, tile, gemm, rows):
            return tile
    return Streamed(16, max(4, tokens), fold=4, stages=6)


def _batched(device: Device, gemm: Gemm, rows: int) -> Streamed:
    """Where tiles are few, split K rather than shrink them, since small ones reread x from L2."""
    tokens = min(power_of_two(rows), 128 if device.capability >= 90 else 64)
    tile = Streamed(128, tokens, warps=8 if tokens >= 64 else 4)
    most_splits = 1 if gemm.activation else min(8, max(1, gemm.k // _SPLIT_K))
    for smaller in ({"channels": 64, "tokens": min(tokens, 64), "warps": 4}, {"tokens": 32}):
        if not _fills(device, tile, gemm, rows, 0.7 / most_splits):
            tile = replace(tile, stages=6, **smaller)  # type: ignore[arg-type]
    return replace(tile, splits=min(most_splits, max(1, device.sm_count // tile.count(gemm, rows))))
