"""Gluon device functions for the two warp groups that take tiles, and store their results."""

from ..fp8.formulas import finite_sizes, fp8_bits, quotient, scale_for
from ..mlp.activations import gated, widen
from ..runtime.gluon import gl, jit, mbarrier
from ..runtime.group_layouts import in_rows
from ..runtime.pipeline import GROUP_ROWS, advance, release
from .formulas import SCALE_BLOCK
from .hopper_feed import second_half, take
from .hopper_products import multiply_fp8, multiply_halves, multiply_with_spares


@jit
def _store(ptr, values, first, count, left, WIDTH: gl.constexpr):
    LAYOUT: gl.constexpr = in_rows(values.shape[1], values.dtype.primitive_bitwidth)
    row = gl.arange(0, values.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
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
def _finish(sums, outputs, first, count, left, DTYPE, PRODUCT, TILE):
    out_ptr, out_scale_ptr = outputs
    ACTIVATION: gl.constexpr = PRODUCT.activation
    if ACTIVATION != "":
        hidden = gated(widen(sums[0].to(DTYPE)), sums[1].to(DTYPE), ACTIVATION)
        if out_scale_ptr is not None:
            hidden = _quantized(hidden, out_scale_ptr, first, count, left, PRODUCT)
        _store(out_ptr, hidden, first, count, left, PRODUCT.width)
    else:
        _store(out_ptr, sums[0].to(DTYPE), first, count, left, PRODUCT.width)
        right = second_half(left, PRODUCT, TILE)
        _store(out_ptr, sums[1].to(DTYPE), first, count, right, PRODUCT.width)


@jit
def multiply_tiles(
    halves, ring, spares, mail, scales, outputs, DTYPE, PRODUCT, TILE, GROUP: gl.constexpr
):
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
                sums, stage, phase = multiply_fp8(
                    halves, ring, stage, phase, started, scales, own, STEPS, PRODUCT, TILE, GROUP
                )
            elif work[2] > TILE.rows if TILE.spare > 0 else False:
                # This adds zero. If both branches have the same operands, ptxas 12.8 can work out
                # their descriptors in this one alone.
                stage += work[1] >> 31
                sums, more, stage, phase = multiply_with_spares(
                    halves, ring, spares, stage, phase, STEPS, GROUP
                )
                rest = work[1] + TILE.rows, work[2] - TILE.rows, left + GROUP * GROUP_ROWS
                _finish(more, outputs, rest[0], rest[1], rest[2], DTYPE, PRODUCT, TILE)
            else:
                sums, stage, phase = multiply_halves(ring, stage, phase, STEPS, GROUP)
            _finish(sums, outputs, first, count, left, DTYPE, PRODUCT, TILE)
        else:  # It only hands the stages back.
            for _step in range(STEPS):
                mbarrier.wait(ring[2].index(stage), phase)
                stage, phase = advance(stage, phase, TILE.stages)
                release(ring, stage, True)
        mail_phase ^= 1
        work = take(mail, mail_phase)
