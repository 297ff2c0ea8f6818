"""Kernels of `quantize_fp8`. They read a dense tensor, and write bytes so that sm_80 can too."""

import triton
import triton.language as tl

from ..runtime.overlap import await_inputs
from .formulas import finite_sizes, fp8_bits, scale_for


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def _bits(values, scale, NATIVE: tl.constexpr):
    """Quantise the quotient that `div_rn` would give, which is slow, above all for zeros.

    With a rounded reciprocal, one correction rounds the quotient rightly too. Tiny scales are
    raised first, so that the excess cannot underflow.
    """
    if NATIVE:
        boost = tl.where(scale < 2.0**-60, 2.0**64, 1.0)
        values, scale = values * boost, scale * boost
        reciprocal = tl.div_rn(tl.full(scale.shape, 1, tl.float32), scale)
        estimate = values * reciprocal
        excess = tl.fma(estimate, scale, values * -1.0)  # Unlike Triton's minus, this turns a zero.
        corrected = tl.fma(excess, -reciprocal, estimate)
        return fp8_bits(tl.where(tl.abs(estimate) < float("inf"), corrected, estimate), NATIVE)
    else:
        return fp8_bits(tl.div_rn(values, scale), NATIVE)


@triton.jit
def fp8_tensor_maxima(x_ptr, maxima_ptr, size, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    """Each program finds the largest finite size in its share."""
    largest = tl.zeros((BLOCK,), tl.float32)
    await_inputs(OVERLAP)
    for block in range(tl.program_id(0), tl.cdiv(size, BLOCK), tl.num_programs(0)):
        index = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        largest = tl.maximum(largest, finite_sizes(_load(x_ptr + index, index < size)))
    tl.store(maxima_ptr + tl.program_id(0), tl.max(largest))


@triton.jit(do_not_specialize=["count"])
def fp8_quantize_tensor(
    x_ptr,
    maxima_ptr,
    bits_ptr,
    scale_ptr,
    size,
    count,
    MAXIMA: tl.constexpr,
    BLOCK: tl.constexpr,
    NATIVE: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    # Backwards, since the end of x is what the first pass has left in L2.
    block = tl.num_programs(0) - 1 - tl.program_id(0)
    index = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(OVERLAP)
    x = _load(x_ptr + index, index < size)
    scale = scale_for(
        tl.max(_load(maxima_ptr + tl.arange(0, MAXIMA), tl.arange(0, MAXIMA) < count))
    )
    tl.store(bits_ptr + index, _bits(x, scale, NATIVE), index < size)
    tl.store(scale_ptr, scale, block == 0)


@triton.jit(do_not_specialize=["count", "rows", "down"])
def fp8_quantize_blocks(
    x_ptr,
    bits_ptr,
    scale_ptr,
    count,
    rows,
    down,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    TALL: tl.constexpr,
    WIDE: tl.constexpr,
    NATIVE: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """There are `count` blocks of HEIGHT by WIDTH, in matrices that are `down` blocks high.

    A program takes a GROUP of them, in tiles of TALL by WIDE.
    """
    ACROSS: tl.constexpr = (COLUMNS + WIDTH - 1) // WIDTH
    TILES: tl.constexpr = (HEIGHT + TALL - 1) // TALL * ((WIDTH + WIDE - 1) // WIDE)
    block = tl.program_id(0).to(tl.int64) * GROUP + tl.arange(0, GROUP)[:, None, None]
    band, left = block // ACROSS, block % ACROSS * WIDTH
    if HEIGHT == 1:
        corner, height = band * COLUMNS + left, 1
    else:
        top = band % down * HEIGHT
        corner, height = (
            (band // down * rows + top) * COLUMNS + left,
            tl.minimum(rows - top, HEIGHT),
        )
    extent = (corner, tl.where(block < count, height, 0), left)
    await_inputs(OVERLAP)
    if TILES == 1:
        index, mask = _tile(extent, 0, COLUMNS, WIDTH, TALL, WIDE)
        x = _load(x_ptr + index, mask)
        sizes = finite_sizes(x)
    else:
        sizes = tl.zeros((GROUP, TALL, WIDE), tl.float32)
        for tile in range(TILES):
            index, mask = _tile(extent, tile, COLUMNS, WIDTH, TALL, WIDE)
            sizes = tl.maximum(sizes, finite_sizes(_load(x_ptr + index, mask)))
    if GROUP == 1:
        largest = tl.max(sizes.reshape((1, TALL * WIDE)), 1)
    else:  # After a reshape, Triton 3.6 can reduce over lanes that hold different blocks.
        largest = tl.max(tl.max(sizes, 2), 1)
    scale = scale_for(largest[:, None, None])
    tl.store(scale_ptr + block, scale, block < count)
    for tile in range(TILES):
        index, mask = _tile(extent, tile, COLUMNS, WIDTH, TALL, WIDE)
        values = x if TILES == 1 else _load(x_ptr + index, mask)
        tl.store(bits_ptr + index, _bits(values, scale, NATIVE), mask)


@triton.jit
def _tile(
    extent, tile, COLUMNS: tl.constexpr, WIDTH: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr
):
    STEPS: tl.constexpr = (WIDTH + WIDE - 1) // WIDE
    corner, height, left = extent
    row = tl.cast(tile // STEPS, tl.int64) * TALL + tl.arange(0, TALL)[None, :, None]
    column = tl.cast(tile % STEPS, tl.int64) * WIDE + tl.arange(0, WIDE)[None, None, :]
    mask = (row < height) & (column < WIDTH) & (left + column < COLUMNS)
    return corner + row * COLUMNS + column, mask
