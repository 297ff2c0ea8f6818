"""The main loops with which a consumer warp group computes its 64 rows of one tile."""

from ...runtime.gluon import gl, hopper, jit, mbarrier, reshaped
from ...runtime.hopper.gemm_pipeline import (
    WARPGROUP_ROWS,
    advance,
    k_first,
    mma,
    release,
    split_columns,
)
from ...runtime.hopper.layouts import accumulator_layout
from ..formulas import weight_scale_pointers
from .producer import ONE_EACH, second_half, x_rows


@jit
def mma_halves(
    pipeline, stage, phase, STEPS: gl.constexpr, GEMM: gl.constexpr, WARPGROUP: gl.constexpr
):
    """Return the 16-bit GEMMs with both halves of the weights, which are made as one."""
    COLUMNS: gl.constexpr = pipeline[1].shape[2 if GEMM.transposed else 1]
    acc = gl.zeros((WARPGROUP_ROWS, COLUMNS), gl.float32, accumulator_layout(COLUMNS, 16))
    acc, stage, phase = mma(acc, stage, phase, pipeline, STEPS, WARPGROUP, GEMM.transposed)
    acc = hopper.warpgroup_mma_wait(0, [acc])
    release(pipeline, stage, True)
    return split_columns(acc, 2), stage, phase


@jit
def mma_with_spares(
    halves,
    pipeline,
    spares,
    stage,
    phase,
    STEPS: gl.constexpr,
    GEMM: gl.constexpr,
    WARPGROUP: gl.constexpr,
):
    """Also return the spare rows' GEMMs with this group's 64 columns of each half.

    There the weights are the left operand, since that one must have 64 rows.
    """
    x_buffers, weight_buffers, full, _ = pipeline
    COLUMNS: gl.constexpr = weight_buffers.shape[2 if GEMM.transposed else 1]
    SPARE: gl.constexpr = spares.shape[1]
    QUARTERS: gl.constexpr = 2 * halves.shape[0]
    BLOCK_K: gl.constexpr = spares.shape[2]
    quarters = reshaped(halves, [QUARTERS, WARPGROUP_ROWS, BLOCK_K])
    acc = gl.zeros((WARPGROUP_ROWS, COLUMNS), gl.float32, accumulator_layout(COLUMNS, 16))
    first = gl.zeros((WARPGROUP_ROWS, SPARE), gl.float32, accumulator_layout(SPARE, 16))
    second = first
    for step in range(STEPS):
        mbarrier.wait(full.index(stage), phase)
        x = x_buffers.index(2 * stage + WARPGROUP)
        weight = k_first(weight_buffers.index(stage), GEMM.transposed)
        spare, quarter = spares.index(stage).permute((1, 0)), 4 * stage + WARPGROUP
        lefts = (
            k_first(quarters.index(quarter), not GEMM.transposed),
            k_first(quarters.index(quarter + 2), not GEMM.transposed),
        )
        running = (
            hopper.warpgroup_mma(x, weight, acc, use_acc=step > 0, is_async=True),
            hopper.warpgroup_mma(lefts[0], spare, first, use_acc=step > 0, is_async=True),
            hopper.warpgroup_mma(lefts[1], spare, second, use_acc=step > 0, is_async=True),
        )
        acc, first, second = hopper.warpgroup_mma_wait(3, running)
        release(pipeline, stage, step > 0)
        stage, phase = advance(stage, phase, full.shape[0])
    acc, first, second = hopper.warpgroup_mma_wait(0, [acc, first, second])
    release(pipeline, stage, True)
    return split_columns(acc, 2), (first.permute((1, 0)), second.permute((1, 0))), stage, phase


@jit
def _block_scales(pointers, exists, step, GEMM: gl.constexpr):
    x_scales, first, second = pointers
    offset = step * GEMM.k_scale_stride
    return gl.load(x_scales + step, exists, 0.0), gl.load(first + offset), gl.load(second + offset)


@jit
def _add_now(acc, partial, scale):
    """LLVM would put this off until after the next GEMM, and run out of registers."""
    if scale is None:
        ADD: gl.constexpr = "add.f32 $0, $1, $2;"
        return gl.inline_asm_elementwise(ADD, "=f,f,f", [partial, acc], gl.float32, False, 1)
    else:
        FMA: gl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
        operands = [partial, scale, acc]
        return gl.inline_asm_elementwise(FMA, "=f,f,f,f", operands, gl.float32, False, 1)


@jit
def mma_fp8(halves, pipeline, stage, phase, started, scales, work, STEPS, GEMM, TILE, WARPGROUP):
    """Return the FP8 GEMMs with both halves of the weights, with their scales applied.

    FP8 tensor cores keep about 14 bits of an accumulator. So each K step has one of its own, which
    is added in fp32 while the other warp group has the tensor cores.
    """
    x_scale_ptr, weight_scale_ptr, tokens_ptr = scales
    expert, first, count, left = work
    x_buffers, _, full, _ = pipeline
    HALF: gl.constexpr = TILE.weight_rows // 2
    LAYOUT: gl.constexpr = accumulator_layout(HALF, 8)
    row, exists = x_rows(tokens_ptr, first, count, WARPGROUP_ROWS, gl.SliceLayout(1, LAYOUT))
    starts = left, second_half(left, GEMM, TILE)
    pointers = (x_scale_ptr + row * GEMM.x_scale_stride,)
    for half in gl.static_range(2):
        weight_row = starts[half]
        if not GEMM.blocks and GEMM.row_scale_stride != 0:
            weight_row += gl.arange(0, HALF, ONE_EACH)
        weight_row = gl.minimum(weight_row, GEMM.weight_count - 1)
        pointers += (weight_scale_pointers(weight_scale_ptr, expert, weight_row, GEMM),)
    loaded = _block_scales(pointers, exists, 0, GEMM)
    partial = gl.zeros((WARPGROUP_ROWS, HALF), gl.float32, LAYOUT)
    acc = partial, partial
    for step in range(STEPS):
        current = loaded
        if GEMM.blocks:
            loaded = _block_scales(pointers, exists, gl.minimum(step + 1, STEPS - 1), GEMM)
        mbarrier.wait(full.index(stage), phase)
        x = x_buffers.index(2 * stage + WARPGROUP)
        weights = halves.index(2 * stage), halves.index(2 * stage + 1)
        stage, phase = advance(stage, phase, TILE.stages)
        added = ()
        for half in gl.static_range(2):
            weight = weights[half].permute((1, 0))
            running = hopper.warpgroup_mma(x, weight, partial, use_acc=False, is_async=True)
            partial = hopper.warpgroup_mma_wait(0, [running])
            if half == 1:
                release(pipeline, stage, True)
                if TILE.staggered and WARPGROUP == 0:
                    mbarrier.arrive(started, pred=step == 0)
            scale = (current[0] * current[1 + half])[:, None] if GEMM.blocks else None
            added += (_add_now(acc[half], partial, scale),)
        acc = added
    if not GEMM.blocks:
        scaled = ()
        for half in gl.static_range(2):
            scale = loaded[1 + half]
            if GEMM.row_scale_stride != 0:
                scale = gl.convert_layout(scale, gl.SliceLayout(0, LAYOUT))[None, :]
            scaled += (acc[half] * loaded[0][:, None] * scale,)
        acc = scaled
    return acc, stage, phase
