"""Which tiles a CTA takes, and where each lies."""

from ...moe.formulas import SCALE_BLOCK
from ...runtime.gluon import gl, jit
from ...runtime.rows import grouped_order
from ..formulas import scale_stride


@jit
def _grid(rows, GEMM: gl.constexpr, TILE: gl.constexpr):
    return gl.cdiv(rows, TILE.tokens), gl.cdiv(GEMM.weight_count, TILE.weight_rows)


@jit
def own_tiles(rows, GEMM: gl.constexpr, TILE: gl.constexpr):
    """Return the start, end and step of this CTA's tiles. Each split of K counts as one."""
    down, across = _grid(rows, GEMM, TILE)
    return gl.program_id(0), down * across * TILE.splits, gl.num_programs(0)


@jit
def locate(tile, rows, GEMM: gl.constexpr, TILE: gl.constexpr):
    """Return a tile's first token, each half's first row in its own weight, and its K steps.

    TMA is slow to fill rows past the end, so the last tiles move back. Some tokens' results are
    then written twice, with the same bits.
    """
    HALF: gl.constexpr = TILE.weight_rows // 2
    RUN: gl.constexpr = TILE.promote_every
    STEPS: gl.constexpr = (GEMM.k + RUN * SCALE_BLOCK - 1) // (RUN * SCALE_BLOCK) * RUN
    SHARE: gl.constexpr = (STEPS + TILE.splits - 1) // TILE.splits
    row, column = 0, tile // TILE.splits
    if not TILE.all_tokens:
        down, across = _grid(rows, GEMM, TILE)
        row, column = grouped_order(column, down, across, TILE.group_m)
    last = scale_stride(rows).to(gl.int32) - TILE.tokens
    token = gl.maximum(gl.minimum(row * TILE.tokens, last), 0)
    first = tile % TILE.splits * SHARE
    steps = first, gl.minimum(first + SHARE, STEPS)
    if GEMM.stacked:
        return token, (column * HALF, column * HALF), steps
    else:
        return token, (2 * column * HALF, (2 * column + 1) * HALF), steps
