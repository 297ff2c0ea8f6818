"""Gluon device functions for the two warp groups that each multiply 64 rows of a tile."""

from ..fp8.formulas import finite_sizes, fp8_bits, quotient, scale_for
from ..mlp.activations import gated, widen
from ..runtime.gluon import constexpr_function, gl, hopper, jit, mbarrier
from ..runtime.pipeline import GROUP_ROWS, advance, multiply, release, split_columns
from .formulas import SCALE_BLOCK, weight_scale_pointers
from .hopper_feed import ONE_EACH, in_rows, rows_of_weights, second_half, take, x_rows


@constexpr_function
def _of_sums(columns, bits):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@jit
def _halves(ring, stage, phase, STEPS: gl.constexpr, GROUP: gl.constexpr):
    """Return the 16-bit products with both halves of the weights, which are made as one."""
    COLUMNS: gl.constexpr = ring[1].shape[1]
    sums = gl.zeros((GROUP_ROWS, COLUMNS), gl.float32, _of_sums(COLUMNS, 16))
    sums, stage, phase = multiply(sums, stage, phase, ring, 0, STEPS, True, GROUP)
    sums = hopper.warpgroup_mma_wait(0, [sums])
    release(ring, stage, True)
    return split_columns(sums, 2), stage, phase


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
def _fp8_halves(halves, ring, stage, phase, started, scales, work, STEPS, PRODUCT, TILE, GROUP):
    """Return the FP8 products with both halves of the weights, with their scales applied.

    FP8 tensor cores keep about 14 bits of a running sum. So each step has a sum of its own, which
    is added in fp32 while the other group has the tensor cores.
    """
    x_scale_ptr, weight_scale_ptr, tokens_ptr = scales
    expert, first, count, left = work
    x_buffers, _, filled, _ = ring
    HALF: gl.constexpr = TILE.weight_rows // 2
    LAYOUT: gl.constexpr = _of_sums(HALF, 8)
    row, exists = x_rows(tokens_ptr, first, count, gl.SliceLayout(1, LAYOUT))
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


@jit
def _store(ptr, values, first, count, left, WIDTH: gl.constexpr):
    LAYOUT: gl.constexpr = in_rows(values.shape[1], values.dtype.primitive_bitwidth)
    row = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, values.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    left = left // 16 * 16  # As it is already, but Triton must see that to widen the stores.
    corner = ptr + first.to(gl.int64) * WIDTH + left
    mask = (row < count) & (column < WIDTH - left)
    gl.store(corner + row * WIDTH + column, gl.convert_layout(values, LAYOUT), mask)


@jit
def _quantized(hidden, scale_ptr, first, count, left, PRODUCT: gl.constexpr):
    """With blocks, a tile's columns are one group and its scales are written. Else one is read."""
    hidden = hidden.to(gl.float32)
    if PRODUCT.blocks:
        scale = scale_for(gl.max(finite_sizes(hidden), 1), INLINE=True)
        row = gl.arange(0, GROUP_ROWS, scale.type.layout)
        group = (first + row).to(gl.int64) * (PRODUCT.width // SCALE_BLOCK) + left // SCALE_BLOCK
        gl.store(scale_ptr + group, scale, row < count)
        scale = scale[:, None]
    else:
        scale = gl.load(scale_ptr)
    return fp8_bits(quotient(hidden, scale, True), True).to(gl.float8e4nv, bitcast=True)


@jit
def multiply_tiles(halves, ring, mail, scales, outputs, DTYPE, PRODUCT, TILE, GROUP: gl.constexpr):
    out_ptr, out_scale_ptr = outputs
    ACTIVATION: gl.constexpr = PRODUCT.activation
    STEPS: gl.constexpr = (PRODUCT.depth + halves.shape[2] - 1) // halves.shape[2]
    stage, phase, mail_phase = 0, 0, 0
    work = take(mail, mail_phase)
    while work[2] > 0:
        first, count, left = work[1] + GROUP * GROUP_ROWS, work[2] - GROUP * GROUP_ROWS, work[3]
        # Every expert is at least 0. Without a branch here, ptxas can serialise the products.
        if count > 0 if TILE.skipping else work[0] >= 0:
            if halves.dtype.is_fp8():
                own, started = (work[0], first, count, left), mail[3].index(0)
                if TILE.staggered and GROUP == 1:
                    mbarrier.wait(started, mail_phase)
                sums, stage, phase = _fp8_halves(
                    halves, ring, stage, phase, started, scales, own, STEPS, PRODUCT, TILE, GROUP
                )
            else:
                sums, stage, phase = _halves(ring, stage, phase, STEPS, GROUP)
            if ACTIVATION != "":
                hidden = gated(widen(sums[0].to(DTYPE)), sums[1].to(DTYPE), ACTIVATION)
                if out_scale_ptr is not None:
                    hidden = _quantized(hidden, out_scale_ptr, first, count, left, PRODUCT)
                _store(out_ptr, hidden, first, count, left, PRODUCT.width)
            else:
                _store(out_ptr, sums[0].to(DTYPE), first, count, left, PRODUCT.width)
                right = second_half(left, PRODUCT, TILE)
                _store(out_ptr, sums[1].to(DTYPE), first, count, right, PRODUCT.width)
        else:  # It only hands the stages back.
            for _step in range(STEPS):
                mbarrier.wait(ring[2].index(stage), phase)
                stage, phase = advance(stage, phase, TILE.stages)
                release(ring, stage, True)
        mail_phase ^= 1
        work = take(mail, mail_phase)
