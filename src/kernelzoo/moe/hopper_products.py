"""Gluon device functions with which a warp group multiplies its 64 rows of one tile."""

from ..runtime.gluon import gl, hopper, jit, mbarrier, reshaped
from ..runtime.group_layouts import of_sums
from ..runtime.pipeline import GROUP_ROWS, advance, multiply, release, split_columns
from .formulas import weight_scale_pointers
from .hopper_feed import ONE_EACH, rows_of_weights, second_half, x_rows


@jit
def multiply_halves(ring, stage, phase, STEPS: gl.constexpr, GROUP: gl.constexpr):
    """Return the 16-bit products with both halves of the weights, which are made as one."""
    COLUMNS: gl.constexpr = ring[1].shape[1]
    sums = gl.zeros((GROUP_ROWS, COLUMNS), gl.float32, of_sums(COLUMNS, 16))
    sums, stage, phase = multiply(sums, stage, phase, ring, 0, STEPS, True, GROUP)
    sums = hopper.warpgroup_mma_wait(0, [sums])
    release(ring, stage, True)
    return split_columns(sums, 2), stage, phase


@jit
def multiply_with_spares(
    halves, ring, spares, stage, phase, STEPS: gl.constexpr, GROUP: gl.constexpr
):
    """Also return the spare rows' products with this group's 64 columns of each half.

    There the weights are the left operand, since that one must have 64 rows.
    """
    x_buffers, weight_buffers, filled, _ = ring
    COLUMNS: gl.constexpr = weight_buffers.shape[1]
    SPARE: gl.constexpr = spares.shape[1]
    QUARTERS: gl.constexpr = 2 * halves.shape[0]
    STEP: gl.constexpr = halves.shape[2]
    quarters = reshaped(halves, [QUARTERS, GROUP_ROWS, STEP])
    sums = gl.zeros((GROUP_ROWS, COLUMNS), gl.float32, of_sums(COLUMNS, 16))
    first = gl.zeros((GROUP_ROWS, SPARE), gl.float32, of_sums(SPARE, 16))
    second = first
    for step in range(STEPS):
        mbarrier.wait(filled.index(stage), phase)
        x, weight = x_buffers.index(2 * stage + GROUP), weight_buffers.index(stage).permute((1, 0))
        spare, quarter = spares.index(stage).permute((1, 0)), 4 * stage + GROUP
        running = (
            hopper.warpgroup_mma(x, weight, sums, use_acc=step > 0, is_async=True),
            hopper.warpgroup_mma(
                quarters.index(quarter), spare, first, use_acc=step > 0, is_async=True
            ),
            hopper.warpgroup_mma(
                quarters.index(quarter + 2), spare, second, use_acc=step > 0, is_async=True
            ),
        )
        sums, first, second = hopper.warpgroup_mma_wait(3, running)
        release(ring, stage, step > 0)
        stage, phase = advance(stage, phase, filled.shape[0])
    sums, first, second = hopper.warpgroup_mma_wait(0, [sums, first, second])
    release(ring, stage, True)
    return split_columns(sums, 2), (first.permute((1, 0)), second.permute((1, 0))), stage, phase


@jit
def _block_scales(pointers, exists, step, PRODUCT: gl.constexpr):
    x_scales, first, second = pointers
    offset = step * PRODUCT.depth_scale_stride
    return gl.load(x_scales + step, exists, 0.0), gl.load(first + offset), gl.load(second + offset)


@jit
def _add_now(sums, partial, scale):
    """LLVM would put this off until after the next product, and run out of registers."""
    if scale is None:
        ADD: gl.constexpr = "add.f32 $0, $1, $2;"
        return gl.inline_asm_elementwise(ADD, "=f,f,f", [partial, sums], gl.float32, False, 1)
    else:
        FMA: gl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
        operands = [partial, scale, sums]
        return gl.inline_asm_elementwise(FMA, "=f,f,f,f", operands, gl.float32, False, 1)


@jit
def multiply_fp8(halves, ring, stage, phase, started, scales, work, STEPS, PRODUCT, TILE, GROUP):
    """Return the FP8 products with both halves of the weights, with their scales applied.

    FP8 tensor cores keep about 14 bits of a running sum. So each step has a sum of its own, which
    is added in fp32 while the other group has the tensor cores.
    """
    x_scale_ptr, weight_scale_ptr, tokens_ptr = scales
    expert, first, count, left = work
    x_buffers, _, filled, _ = ring
    HALF: gl.constexpr = TILE.weight_rows // 2
    LAYOUT: gl.constexpr = of_sums(HALF, 8)
    row, exists = x_rows(tokens_ptr, first, count, GROUP_ROWS, gl.SliceLayout(1, LAYOUT))
    starts = left, second_half(left, PRODUCT, TILE)
    pointers = (x_scale_ptr + row * PRODUCT.x_scale_stride,)
    for half in gl.static_range(2):
        weight_row = starts[half]
        if not PRODUCT.blocks and PRODUCT.row_scale_stride != 0:
            weight_row += gl.arange(0, HALF, ONE_EACH)
        weight_row = gl.minimum(weight_row, rows_of_weights(PRODUCT) - 1)
        pointers += (weight_scale_pointers(weight_scale_ptr, expert, weight_row, PRODUCT),)
    loaded = _block_scales(pointers, exists, 0, PRODUCT)
    partial = gl.zeros((GROUP_ROWS, HALF), gl.float32, LAYOUT)
    sums = partial, partial
    for step in range(STEPS):
        current = loaded
        if PRODUCT.blocks:
            loaded = _block_scales(pointers, exists, gl.minimum(step + 1, STEPS - 1), PRODUCT)
        mbarrier.wait(filled.index(stage), phase)
        x = x_buffers.index(2 * stage + GROUP)
        weights = halves.index(2 * stage), halves.index(2 * stage + 1)
        stage, phase = advance(stage, phase, TILE.stages)
        added = ()
        for half in gl.static_range(2):
            weight = weights[half].permute((1, 0))
            running = hopper.warpgroup_mma(x, weight, partial, use_acc=False, is_async=True)
            partial = hopper.warpgroup_mma_wait(0, [running])
            if half == 1:
                release(ring, stage, True)
                if TILE.staggered and GROUP == 0:
                    mbarrier.arrive(started, pred=step == 0)
            scale = (current[0] * current[1 + half])[:, None] if PRODUCT.blocks else None
            added += (_add_now(sums[half], partial, scale),)
        sums = added
    if not PRODUCT.blocks:
        scaled = ()
        for half in gl.static_range(2):
            scale = loaded[1 + half]
            if PRODUCT.row_scale_stride != 0:
                scale = gl.convert_layout(scale, gl.SliceLayout(0, LAYOUT))[None, :]
            scaled += (sums[half] * loaded[0][:, None] * scale,)
        sums = scaled
    return sums, stage, phase
