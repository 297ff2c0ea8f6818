"""The two consumer warp groups, which take tiles from the scheduler and store their results."""

from ...fp8.formulas import finite_abs, fp8_bits, quotient, scale_for
from ...mlp.activations import gated, widen
from ...runtime.gluon import gl, jit, mbarrier
from ...runtime.hopper.gemm_pipeline import WARPGROUP_ROWS, advance, release
from ...runtime.hopper.layouts import row_layout
from ..formulas import SCALE_BLOCK
from .mma import mma_fp8, mma_halves, mma_with_spares
from .producer import next_work, second_half


@jit
def _store(ptr, values, first, count, left, WIDTH: gl.constexpr):
    LAYOUT: gl.constexpr = row_layout(values.shape[1], values.dtype.primitive_bitwidth)
    row = gl.arange(0, values.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, values.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    left = left // 16 * 16  # As it is already, but Triton must see that to widen the stores.
    corner = ptr + first.to(gl.int64) * WIDTH + left
    mask = (row < count) & (column < WIDTH - left)
    gl.store(corner + row * WIDTH + column, gl.convert_layout(values, LAYOUT), mask)


@jit
def _quantized(hidden, scale_ptr, first, count, left, GEMM: gl.constexpr):
    """With blocks, a tile's columns are one group and its scales are written. Else one is read."""
    hidden = hidden.to(gl.float32)
    if GEMM.blocks:
        scale = scale_for(gl.max(finite_abs(hidden), 1), INLINE=True)
        row = gl.arange(0, WARPGROUP_ROWS, scale.type.layout)
        group = (first + row).to(gl.int64) * (GEMM.width // SCALE_BLOCK) + left // SCALE_BLOCK
        gl.store(scale_ptr + group, scale, row < count)
        scale = scale[:, None]
    else:
        scale = gl.load(scale_ptr)
    return fp8_bits(quotient(hidden, scale, True), True).to(gl.float8e4nv, bitcast=True)


@jit
def _epilogue(acc, outputs, first, count, left, DTYPE, GEMM, TILE):
    out_ptr, out_scale_ptr = outputs
    ACTIVATION: gl.constexpr = GEMM.activation
    if ACTIVATION != "":
        hidden = gated(widen(acc[0].to(DTYPE)), acc[1].to(DTYPE), ACTIVATION)
        if out_scale_ptr is not None:
            hidden = _quantized(hidden, out_scale_ptr, first, count, left, GEMM)
        _store(out_ptr, hidden, first, count, left, GEMM.width)
    else:
        _store(out_ptr, acc[0].to(DTYPE), first, count, left, GEMM.width)
        right = second_half(left, GEMM, TILE)
        _store(out_ptr, acc[1].to(DTYPE), first, count, right, GEMM.width)


@jit
def consume(
    halves, pipeline, spares, scheduler, scales, outputs, DTYPE, GEMM, TILE, WARPGROUP: gl.constexpr
):
    STEPS: gl.constexpr = (GEMM.k + halves.shape[2] - 1) // halves.shape[2]
    stage, phase, scheduler_phase = 0, 0, 0
    work = next_work(scheduler, scheduler_phase)
    while work[2] > 0:
        first, count, left = (
            work[1] + WARPGROUP * WARPGROUP_ROWS,
            work[2] - WARPGROUP * WARPGROUP_ROWS,
            work[3],
        )
        # Every expert is at least 0. Without a branch here, ptxas can serialise the GEMMs.
        if count > 0 if TILE.skipping else work[0] >= 0:
            if halves.dtype.is_fp8():
                own, started = (work[0], first, count, left), scheduler[3].index(0)
                if TILE.staggered and WARPGROUP == 1:
                    mbarrier.wait(started, scheduler_phase)
                acc, stage, phase = mma_fp8(
                    halves,
                    pipeline,
                    stage,
                    phase,
                    started,
                    scales,
                    own,
                    STEPS,
                    GEMM,
                    TILE,
                    WARPGROUP,
                )
            elif work[2] > TILE.rows if TILE.spare > 0 else False:
                # This adds zero, but ptxas cannot tell. If both branches had the same operands,
                # ptxas 12.8 could compute their descriptors in this branch alone.
                stage += work[1] >> 31
                acc, more, stage, phase = mma_with_spares(
                    halves, pipeline, spares, stage, phase, STEPS, WARPGROUP
                )
                rest = work[1] + TILE.rows, work[2] - TILE.rows, left + WARPGROUP * WARPGROUP_ROWS
                _epilogue(more, outputs, rest[0], rest[1], rest[2], DTYPE, GEMM, TILE)
            else:
                acc, stage, phase = mma_halves(pipeline, stage, phase, STEPS, WARPGROUP)
            _epilogue(acc, outputs, first, count, left, DTYPE, GEMM, TILE)
        else:  # With no rows of its own, it only releases the stages.
            for _step in range(STEPS):
                mbarrier.wait(pipeline[2].index(stage), phase)
                stage, phase = advance(stage, phase, TILE.stages)
                release(pipeline, stage, True)
        scheduler_phase ^= 1
        work = next_work(scheduler, scheduler_phase)
