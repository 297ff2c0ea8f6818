"""Two GEMMs of `fused_head` on sm_90. `runtime.hopper.persistent_gemm` has their main loop."""

from ...runtime.gluon import gl, jit
from ...runtime.hopper.gemm_pipeline import WARPGROUP_ROWS
from ...runtime.hopper.layouts import accumulator_layout
from ...runtime.hopper.persistent_gemm import rounded, run_tiles, stateless, store_rounded, unpacked
from ...runtime.hopper.slots import read, write
from ...runtime.pdl import gdc_wait
from ..formulas import LOG2_E
from ..fused_kernels import AGAIN, PICKED, SHIFT, STATS


@jit
def _rows_of(place, TILE: gl.constexpr):
    LAYOUT: gl.constexpr = gl.SliceLayout(1, accumulator_layout(TILE.part, 16))
    return place[0] + gl.arange(0, WARPGROUP_ROWS, LAYOUT)


@jit
def _begin(context, place, TILE: gl.constexpr):
    """Return each row's shift, its label's column in the tile, and its sum and largest so far."""
    target_ptr, stats_ptr, _ = context
    row = _rows_of(place, TILE)
    shift = gl.load(stats_ptr + STATS * row + SHIFT)
    label = gl.load(target_ptr + row).to(gl.int32) - place[1]
    return shift, label, gl.zeros_like(shift), gl.full_like(shift, float("-inf"))


@jit
def _exponentiate(parts, buffers, state, context, place, PIECE: gl.constexpr, TILE: gl.constexpr):
    _, stats_ptr, summaries_ptr = context
    shift, label, total, top = state
    logits, row, offset = unpacked(parts[0], TILE), _rows_of(place, TILE), place[2]
    column = gl.arange(0, TILE.part, gl.SliceLayout(0, logits.type.layout))[None, :]
    if TILE.width % TILE.columns != 0:
        left = TILE.width - place[1] - offset
        if left < TILE.part:
            logits = gl.where(column < left, logits, float("-inf"))
    top = gl.maximum(top, gl.max(logits, 1))
    is_label = column == (label - offset)[:, None]
    picked_ptr = (stats_ptr + STATS * row + PICKED)[:, None] + gl.zeros_like(column)
    gl.store(picked_ptr, logits, is_label)
    powers = gl.where(is_label, 0.0, gl.exp2((logits - shift[:, None]) * LOG2_E))
    total += gl.sum(powers, 1)
    if len(buffers) > 0:
        write(buffers[0], powers.to(gl.bfloat16))
    if offset == TILE.columns - TILE.part:
        TILES: gl.constexpr = (TILE.width + TILE.columns - 1) // TILE.columns
        summary_ptr = summaries_ptr + 2 * (row.to(gl.int64) * TILES + place[1] // TILE.columns)
        gl.store(summary_ptr, total)
        gl.store(summary_ptr + 1, top)
    return shift, label, total, top


@jit(do_not_specialize=["target_ptr", "stats_ptr", "again", "rows"])
def head_powers_tma(
    x_desc,
    weight_desc,
    powers_desc,
    target_ptr,
    stats_ptr,
    summaries_ptr,
    again,
    rows,
    K: gl.constexpr,
    TILE: gl.constexpr,
    PDL: gl.constexpr,
):
    """Write exp(logit - shift), or 0 for the label, and a summary of each row of each tile.

    Run `again`, it ends at once unless a row has been given a new shift.
    """
    wanted = again == 0
    if again != 0:
        gdc_wait(PDL)
        wanted = gl.load(stats_ptr + AGAIN) != 0
    if wanted:
        context = target_ptr, stats_ptr, summaries_ptr
        run_tiles("head_powers_tma", rows, K, context, _begin, _exponentiate, TILE, PDL)


@jit
def _add(parts, buffers, state, context, place, PIECE: gl.constexpr, TILE: gl.constexpr):
    term = rounded(parts[0], TILE)
    write(buffers[0], read(buffers[0], term) + term)
    return state


@jit(do_not_specialize=["rows", "k"])
def head_weight_gradient_tma(
    powers_desc, x_desc, first_desc, second_desc, rows, k, TILE: gl.constexpr, PDL: gl.constexpr
):
    """Write a chunk's share of the weight's gradient, or add it. Its `rows` are the classes.

    To add, it gets the gradient twice: as a source and as a result. cuBLAS leaves the tensor cores
    idle while it adds, which costs 8% at a K of 1,536.
    """
    KERNEL: gl.constexpr = "head_weight_gradient_tma"
    if TILE.sources > 0:
        run_tiles(KERNEL, rows, k, None, stateless, _add, TILE, PDL)
    else:
        run_tiles(KERNEL, rows, k, None, stateless, store_rounded, TILE, PDL)
