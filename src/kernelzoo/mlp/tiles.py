"""Tile rules of the gated MLP. They depend on sizes and the device, never on a timing.

Each GEMM is [rows, K] by [K, width]. A rule returns None where cuBLAS, with the
elementwise kernel after it, measures faster than a fused kernel.
"""

from dataclasses import dataclass, replace

from ..runtime.device import Device
from ..runtime.sizes import ceil_div, power_of_two

DECODE_ROWS = 64
DECODE_DOWN_ROWS = 128
GROUP_M = 8
# The height of a large GEMM's tile, ours or cuBLAS's.
_TILE_ROWS = 128
# Weights up to this size are prefetched into L2 during the kernel before. More is slower.
_PREFETCH_BYTES = 12 << 20
# From this many hidden values on, inference goes in chunks of tokens to save memory. Each chunk
# adds about 10 microseconds of kernel start and drain, so there are only two until they are large.
_SPLIT_VALUES = 48 << 20
_CHUNK_VALUES = 64 << 20


@dataclass(frozen=True)
class Elementwise:
    rows: int
    block: int
    warps: int = 4


@dataclass(frozen=True)
class Gemm:
    """A tile of the plain kernels. On few tokens, fetching the weights is all that takes time."""

    rows: int
    columns: int
    """Any number for the gate and up projections of few tokens, and otherwise a power of two."""
    block_k: int
    stages: int
    split_k: int = 1
    prefetch: bool = False
    warps: int = 4

    def programs(self, rows: int, width: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(width, self.columns)


LARGE = Gemm(128, 64, 64, stages=3, warps=8)


def elementwise(width: int, item_bytes: int) -> Elementwise:
    """Each thread takes 16 bytes of each operand, from one row where that leaves none idle."""
    whole = 2048 // item_bytes
    block = whole if width % whole == 0 else min(power_of_two(width), 512)
    return Elementwise(whole // block, block)


def chunks(device: Device, rows: int, width: int) -> list[int]:
    """Return the sizes of the chunks of tokens, which reuse one buffer of hidden values."""
    # With any multiple of four column tiles, this many rows fill whole waves.
    unit = _TILE_ROWS * max(1, device.sm_count // 4)
    if rows * width < _SPLIT_VALUES or rows < 1.75 * unit:
        return [rows]
    size = unit * min(round(rows / (2 * unit)), ceil_div(_CHUNK_VALUES, unit * width))
    full = max(1, round(rows / size) - 1)
    return [size] * full + [rows - size * full]


def projection(device: Device, rows: int, k: int, width: int) -> Gemm:
    """The gate and up projections with the activation, for up to `DECODE_ROWS` tokens."""
    return _fitted(device, _decode_projection(device, rows, k, width), k, width, weights=2)


def _decode_projection(device: Device, rows: int, k: int, width: int) -> Gemm:
    """Give each SM a whole number of programs, with stages that just fill it.

    Programs start wherever there is room, so with room to spare they spread unevenly.
    """

    def columns_each(programs: int) -> int:
        return ceil_div(width, programs * device.sm_count)

    waves = ceil_div(width, 32 * device.sm_count)
    if rows <= 16:
        if waves in (3, 5):
            return Gemm(16, columns_each(waves), 128, stages=4 if waves == 3 else 3)
        return Gemm(16, 32, 256, stages=4 if waves == 1 and k > 2048 else 3)
    # With 64 rows Triton uses wgmma, which is faster even if most of the rows are empty.
    if waves == 1:
        return Gemm(64, 16 if columns_each(1) <= 16 else 32, 128, stages=4)
    if waves == 2:
        return Gemm(64, 64, 64, stages=5)
    # A multiple of four. With narrower stores, ptxas can serialise the GEMMs.
    columns = 4 * ceil_div(columns_each(3 if waves == 3 else ceil_div(waves, 2)), 4)
    return Gemm(64, columns, 64, stages=3 if waves in (5, 6) else 4)


def large_projection(device: Device, rows: int, k: int, width: int) -> Gemm | None:
    """The same for many tokens, where Gluon is off. It has been measured on sm_90 alone."""
    # Its main loop is slower than cuBLAS's, which a long K makes the larger effect.
    pays = k <= 1536 and LARGE.programs(rows, width) >= 0.7 * device.sm_count
    return LARGE if pays and device.capability == 90 else None


def down(device: Device, rows: int, k: int, width: int) -> Gemm | None:
    """The down projection. It has few columns and a long K, so its warps use split-K."""
    # Its gain is the prefetch, which more programs or larger weights than these undo.
    if rows <= 16:
        tile = Gemm(16, 8, 256, stages=4, split_k=4)
        most_programs, most_bytes = device.sm_count, _PREFETCH_BYTES
    else:
        tile = Gemm(16, 16, 128, stages=4, split_k=4)
        most_programs, most_bytes = 2 * device.sm_count, _PREFETCH_BYTES // 2
    if tile.programs(rows, width) > most_programs or 2 * k * width > most_bytes:
        return None
    return _fitted(device, tile, k, width, weights=1)


def _fitted(device: Device, tile: Gemm, k: int, width: int, weights: int) -> Gemm:
    """Shorten BLOCK_K to fit K, and the pipeline to fit the device's shared memory."""
    block_k = min(tile.block_k, max(32, power_of_two(ceil_div(k, tile.split_k))))
    stage_bytes = 2 * (tile.rows + weights * power_of_two(tile.columns)) * tile.split_k * block_k
    return replace(
        tile,
        block_k=block_k,
        stages=min(tile.stages, device.shared_bytes // stage_bytes),
        prefetch=2 * weights * k * width <= _PREFETCH_BYTES,
    )
