"""The FP8 quantiser's kernels, for `quantize_fp8` and for the activations of `fused_moe`.

x has dense rows that lie STRIDE apart, and the output is dense. The output may be typed as bytes,
so that sm_80, which has no float8, can write it too.

Given `counts_ptr`, the rows come in batches of `capacity`, and only the first `counts[batch]` of
each are in use. The others hold anything, so they are neither read nor written.

Programs run from the end of x to its start, since the end is what the kernel before has left in L2.
"""

import triton
import triton.language as tl

from ..runtime.pdl import gdc_wait
from .formulas import finite_abs, fp8_bits, scale_for

SEGMENT = tl.constexpr(256)


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def _store(pointers, values, scale, mask, NATIVE: tl.constexpr):
    """Store values / scale in FP8, with the quotient rounded as `div_rn` would round it.

    `div_rn` itself is slow, above all for zeros. A multiplication by the rounded reciprocal and one
    correction give the same result. Tiny scales are raised first, so that the correction cannot
    underflow.
    """
    if NATIVE:
        boost = tl.where(scale < 2.0**-60, 2.0**64, 1.0)
        values, scale = values * boost, scale * boost
        reciprocal = tl.div_rn(tl.full(scale.shape, 1, tl.float32), scale)
        estimate = values * reciprocal
        excess = tl.fma(estimate, scale, values * -1.0)  # Triton's unary minus would not give -0.
        corrected = tl.fma(excess, -reciprocal, estimate)
        quotient = tl.where(tl.abs(estimate) < float("inf"), corrected, estimate)
    else:
        quotient = tl.div_rn(values, scale)
    tl.store(pointers, fp8_bits(quotient, NATIVE).to(pointers.dtype.element_ty, bitcast=True), mask)


@triton.jit
def _in_use(row, exists, counts_ptr, capacity):
    if counts_ptr is not None:
        row = row.to(tl.int32)
        exists = exists & (row % capacity < tl.load(counts_ptr + row // capacity, exists, 0))
    return exists


@triton.jit
def _span(block, extent, COLUMNS: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr):
    """Return the offsets of a BLOCK of values in x and in the output, and which of them exist.

    Without COLUMNS, x is one dense run of `size` values. With it, a block is made of segments of
    rows, so that each segment needs only one look at `counts_ptr`.
    """
    size, counts_ptr, capacity = extent
    if COLUMNS is None:
        index = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        return index, index, index < size
    else:
        ACROSS: tl.constexpr = (COLUMNS + SEGMENT - 1) // SEGMENT
        SEGMENTS: tl.constexpr = BLOCK // SEGMENT
        segment = tl.cast(block, tl.int64) * SEGMENTS + tl.arange(0, SEGMENTS)[:, None]
        row = segment // ACROSS
        column = segment % ACROSS * SEGMENT + tl.arange(0, SEGMENT)[None, :]
        mask = _in_use(row, row * COLUMNS < size, counts_ptr, capacity) & (column < COLUMNS)
        return row * STRIDE + column, row * COLUMNS + column, mask


@triton.jit
def _amax(x_ptr, extent, blocks, COLUMNS: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr):
    """Return the largest finite absolute value in a range of blocks."""
    first, end, step = blocks
    if COLUMNS is None:
        amax = tl.zeros((BLOCK,), tl.float32)
    else:
        amax = tl.zeros((BLOCK // SEGMENT, SEGMENT), tl.float32)
    for block in range(first, end, step):
        source, _, mask = _span(block, extent, COLUMNS, STRIDE, BLOCK)
        amax = tl.maximum(amax, finite_abs(_load(x_ptr + source, mask)))
    return tl.max(amax)


@triton.jit(do_not_specialize=["blocks", "capacity"])
def fp8_tensor_maxima(
    x_ptr,
    counts_ptr,
    amaxes_ptr,
    size,
    blocks,
    capacity,
    COLUMNS: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """The first pass for one scale over all of x: each program finds the amax of its share."""
    gdc_wait(PDL)
    own = tl.program_id(0), blocks, tl.num_programs(0)
    amax = _amax(x_ptr, (size, counts_ptr, capacity), own, COLUMNS, STRIDE, BLOCK)
    tl.store(amaxes_ptr + tl.program_id(0), amax)


@triton.jit(do_not_specialize=["count", "capacity"])
def fp8_quantize_tensor(
    x_ptr,
    counts_ptr,
    amaxes_ptr,
    out_ptr,
    scale_ptr,
    size,
    count,
    capacity,
    COLUMNS: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    MOST_AMAXES: tl.constexpr,
    STATIC: tl.constexpr,
    NATIVE: tl.constexpr,
    PDL: tl.constexpr,
):
    """Quantise with one scale, which is read if it is STATIC, and otherwise computed and written.

    It comes from the `count` results of the first pass. A small x has no first pass, and each
    program reads all of it instead.
    """
    block, extent = tl.num_programs(0) - 1 - tl.program_id(0), (size, counts_ptr, capacity)
    gdc_wait(PDL)
    source, target, mask = _span(block, extent, COLUMNS, STRIDE, BLOCK)
    x = _load(x_ptr + source, mask)
    if STATIC:
        scale = tl.load(scale_ptr)
    elif amaxes_ptr is None:
        every = 0, tl.num_programs(0), 1
        scale = scale_for(_amax(x_ptr, extent, every, COLUMNS, STRIDE, BLOCK))
    else:
        each = tl.arange(0, MOST_AMAXES)
        scale = scale_for(tl.max(_load(amaxes_ptr + each, each < count)))
    _store(out_ptr + target, x, scale, mask, NATIVE)
    if not STATIC:
        tl.store(scale_ptr, scale, block == 0)


@triton.jit(do_not_specialize=["count", "rows", "down", "capacity", "scale_stride"])
def fp8_quantize_blocks(
    x_ptr,
    counts_ptr,
    out_ptr,
    scale_ptr,
    count,
    rows,
    down,
    capacity,
    scale_stride,
    COLUMNS: tl.constexpr,
    STRIDE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    TALL: tl.constexpr,
    WIDE: tl.constexpr,
    NATIVE: tl.constexpr,
    PDL: tl.constexpr,
):
    """Quantise with a scale for each block of HEIGHT by WIDTH values.

    There are `count` blocks, in matrices that are `down` blocks high. A program takes a GROUP of
    them, in tiles of TALL by WIDE. `counts_ptr` and a STRIDE of its own need a HEIGHT of 1.
    With a `scale_stride` the scales are column-major.
    """
    ACROSS: tl.constexpr = (COLUMNS + WIDTH - 1) // WIDTH
    TILES: tl.constexpr = (HEIGHT + TALL - 1) // TALL * ((WIDTH + WIDE - 1) // WIDE)
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    block = program.to(tl.int64) * GROUP + tl.arange(0, GROUP)[:, None, None]
    band, left = block // ACROSS, block % ACROSS * WIDTH
    if HEIGHT == 1:
        corner, height = band * COLUMNS + left, 1
        if STRIDE != COLUMNS:
            x_ptr += band * (STRIDE - COLUMNS)
    else:
        top = band % down * HEIGHT
        corner, height = (
            (band // down * rows + top) * COLUMNS + left,
            tl.minimum(rows - top, HEIGHT),
        )
    gdc_wait(PDL)
    exists = _in_use(band, block < count, counts_ptr, capacity)
    extent = (corner, tl.where(exists, height, 0), left)
    if TILES == 1:
        index, mask = _tile(extent, 0, COLUMNS, WIDTH, TALL, WIDE)
        x = _load(x_ptr + index, mask)
        magnitudes = finite_abs(x)
    else:
        magnitudes = tl.zeros((GROUP, TALL, WIDE), tl.float32)
        for tile in range(TILES):
            index, mask = _tile(extent, tile, COLUMNS, WIDTH, TALL, WIDE)
            magnitudes = tl.maximum(magnitudes, finite_abs(_load(x_ptr + index, mask)))
    if GROUP == 1:
        amax = tl.max(magnitudes.reshape((1, TALL * WIDE)), 1)
    else:  # After a reshape, Triton 3.6 can reduce over lanes that hold different blocks.
        amax = tl.max(tl.max(magnitudes, 2), 1)
    scale = scale_for(amax[:, None, None])
    place = block if scale_stride is None else block % ACROSS * scale_stride + band
    tl.store(scale_ptr + place, scale, exists)
    for tile in range(TILES):
        index, mask = _tile(extent, tile, COLUMNS, WIDTH, TALL, WIDE)
        values = x if TILES == 1 else _load(x_ptr + index, mask)
        _store(out_ptr + index, values, scale, mask, NATIVE)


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
