"""The two consumer warp groups, which take tiles from the scheduler and store their results."""

from ...runtime.gluon import gl, jit, mbarrier
from ...runtime.hopper.gemm_pipeline import WARPGROUP_ROWS, advance, release
from .mma import mma_fp8, mma_halves, mma_with_spares
from .producer import BLOCK_BYTES, next_work


@jit
def consume(arguments, epilogue: gl.constexpr, DTYPE, GEMM, TILE, WARPGROUP: gl.constexpr):
    halves, pipeline, spares, scheduler, scales, outputs = arguments
    BLOCK_K: gl.constexpr = BLOCK_BYTES * 8 // halves.dtype.primitive_bitwidth
    STEPS: gl.constexpr = (GEMM.k + BLOCK_K - 1) // BLOCK_K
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
                    halves, pipeline, spares, stage, phase, STEPS, GEMM, WARPGROUP
                )
                own_left = left + WARPGROUP * WARPGROUP_ROWS
                rest = work[0], work[1] + TILE.rows, work[2] - TILE.rows, own_left
                epilogue(more, outputs, rest, DTYPE, GEMM, TILE)
            else:
                acc, stage, phase = mma_halves(pipeline, stage, phase, STEPS, GEMM, WARPGROUP)
            epilogue(acc, outputs, (work[0], first, count, left), DTYPE, GEMM, TILE)
        else:  # With no rows of its own, it only releases the stages.
            for _step in range(STEPS):
                mbarrier.wait(pipeline[2].index(stage), phase)
                stage, phase = advance(stage, phase, TILE.stages)
                release(pipeline, stage, True)
        scheduler_phase ^= 1
        work = next_work(scheduler, scheduler_phase)
