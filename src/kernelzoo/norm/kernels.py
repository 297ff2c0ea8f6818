"""Triton kernels of the norms.

A row that fits in BLOCK is read once and reduced in registers. A wider one is cut into several
tiles, which read the row's sums from a buffer that `rms_norm_row_sums` has filled. Outputs are
dense unless they overwrite an input. ALIGN divides the width and every stride, which is what
allows vector loads. SUMS is the dtype of sums and of backward arithmetic; the rest is fp32.
"""

import triton
import triton.language as tl

from ..runtime.pdl import gdc_wait, prefetch_rows
from ..runtime.rows import (
    column_indices,
    load_tile,
    row_indices,
    sum_rows,
    tile_mask,
    tile_pointers,
)


@triton.jit
def _inverse_rms(sum_squares, eps, WIDTH: tl.constexpr):
    if sum_squares.dtype == tl.float64:
        return 1.0 / tl.sqrt(sum_squares / WIDTH + eps)
    else:
        return tl.rsqrt(sum_squares * (1.0 / WIDTH) + eps)


@triton.jit
def _load_scale(weight_ptr, column, WIDTH: tl.constexpr, OFFSET: tl.constexpr):
    scale = tl.load(weight_ptr + column, column < WIDTH, 0.0).to(tl.float32)
    return scale if OFFSET == 0 else scale + OFFSET


@triton.jit
def _round_like(values, ptr):
    return values.to(ptr.dtype.element_ty).to(tl.float32)


@triton.jit(do_not_specialize=["rows", "prefetched_rows", "x_stride", "residual_stride"])
def rms_norm_fwd(
    x_ptr,
    residual_ptr,
    weight_ptr,
    normed_ptr,
    summed_ptr,
    sums_ptr,
    rows,
    prefetched_rows,
    x_stride,
    residual_stride,
    eps,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    OFFSET: tl.constexpr,
    SUMS: tl.constexpr,
    IN_PLACE: tl.constexpr,
    STREAM: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Norm x, or x + residual. IN_PLACE writes over both, and rounds nothing but what it stores."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    first = (tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS
    if PDL and BLOCKS == 1:
        count = tl.minimum(prefetched_rows - first, ROWS)
        prefetch_rows(x_ptr + first * x_stride, x_stride, count, WIDTH)
        if residual_ptr is not None:
            prefetch_rows(residual_ptr + first * residual_stride, residual_stride, count, WIDTH)
        prefetch_rows(weight_ptr, 0, first == 0, WIDTH)
    row = row_indices(first, ROWS)
    column = column_indices(tl.program_id(0) % BLOCKS, WIDTH, ALIGN, ROWS, BLOCK)
    mask = tile_mask(row, rows, column, WIDTH, ROWS)
    gdc_wait(PDL)
    if PDL and BLOCKS == 1 and STREAM:
        # Each program asks for a later one's rows, so memory never waits for a program to start.
        ahead = first + prefetched_rows
        count = tl.minimum(rows - ahead, ROWS)
        prefetch_rows(x_ptr + ahead * x_stride, x_stride, count, WIDTH)
        if residual_ptr is not None:
            prefetch_rows(residual_ptr + ahead * residual_stride, residual_stride, count, WIDTH)

    scale = _load_scale(weight_ptr, column, WIDTH, OFFSET)
    x = load_tile(x_ptr, row, x_stride, column, mask, ALIGN)
    if residual_ptr is not None:
        x += load_tile(residual_ptr, row, residual_stride, column, mask, ALIGN)
        if IN_PLACE:
            tl.store(tile_pointers(residual_ptr, row, residual_stride, column, ALIGN), x, mask)
        else:
            x = _round_like(x, summed_ptr)
            tl.store(tile_pointers(summed_ptr, row, WIDTH, column, ALIGN), x, mask)
    elif ROWS == 1:
        # With no store in its way, ptxas would put off loading the weight until x has arrived.
        tl.debug_barrier()
    if sums_ptr is None:
        sum_squares = sum_rows((x * x).to(SUMS), ROWS)
    else:
        sum_squares = tl.load(sums_ptr + 2 * row)
    normed = x * _inverse_rms(sum_squares, eps, WIDTH)
    if IN_PLACE:
        tl.store(tile_pointers(x_ptr, row, x_stride, column, ALIGN), normed * scale, mask)
    else:
        if OFFSET == 0:
            normed = _round_like(normed, x_ptr if summed_ptr is None else summed_ptr)
        tl.store(tile_pointers(normed_ptr, row, WIDTH, column, ALIGN), normed * scale, mask)


@triton.jit
def _gradients(
    x, grad, scale, inverse_rms, dot, x_ptr, weight_ptr, WIDTH: tl.constexpr, OFFSET: tl.constexpr
):
    """Return x's gradient, and the values that the weight multiplied."""
    along = dot * inverse_rms * (1.0 / WIDTH)
    normed = x * inverse_rms
    grad_x = (grad.to(dot.dtype) * scale - normed * along) * inverse_rms
    if OFFSET == 0 and weight_ptr.dtype.element_ty == tl.float32 and normed.dtype == tl.float32:
        # The weight multiplied the rounded values, and its gradient is fine enough to show it.
        normed = _round_like(normed, x_ptr)
    return grad_x, normed


@triton.jit(do_not_specialize=["rows", "grad_normed_stride", "grad_summed_stride", "x_stride"])
def rms_norm_bwd(
    grad_normed_ptr,
    grad_summed_ptr,
    x_ptr,
    weight_ptr,
    grad_x_ptr,
    partials_ptr,
    sums_ptr,
    rows,
    grad_normed_stride,
    grad_summed_stride,
    x_stride,
    eps,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    OFFSET: tl.constexpr,
    SUMS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
):
    """Write x's gradient, and one row of `partials` for each program: its share of the weight's.

    The inverse RMS is recomputed: x is in registers anyway, and the forward pass saves nothing.
    """
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    part, parts = tl.program_id(0) // BLOCKS, tl.num_programs(0) // BLOCKS
    tiles = (rows - 1) // ROWS + 1
    if PDL and BLOCKS == 1:
        first = part.to(tl.int64) * ROWS
        count = tl.minimum(rows - first, ROWS)
        prefetch_rows(
            grad_normed_ptr + first * grad_normed_stride, grad_normed_stride, count, WIDTH
        )
        prefetch_rows(x_ptr + first * x_stride, x_stride, count, WIDTH)
    column = column_indices(tl.program_id(0) % BLOCKS, WIDTH, ALIGN, ROWS, BLOCK)
    gdc_wait(PDL)

    scale = _load_scale(weight_ptr, column, WIDTH, OFFSET)
    grad_weight = tl.zeros(column.shape, SUMS)
    for tile in tl.range(part, tiles, parts, num_stages=STAGES):
        row = row_indices(tl.cast(tile, tl.int64) * ROWS, ROWS)
        mask = tile_mask(row, rows, column, WIDTH, ROWS)
        x = load_tile(x_ptr, row, x_stride, column, mask, ALIGN)
        grad = load_tile(grad_normed_ptr, row, grad_normed_stride, column, mask, ALIGN)
        if grad_summed_ptr is not None:
            grad_summed = load_tile(grad_summed_ptr, row, grad_summed_stride, column, mask, ALIGN)
        scaled = grad * scale
        if sums_ptr is None:
            # Joined, the two sums share one pass through shared memory and its barriers.
            sum_squares, dot = tl.split(sum_rows(tl.join(x * x, scaled * x).to(SUMS), ROWS))
        else:
            sum_squares, dot = tl.load(sums_ptr + 2 * row), tl.load(sums_ptr + 2 * row + 1)
        inverse_rms = _inverse_rms(sum_squares, eps, WIDTH)
        if ROWS > 1:
            # With eps 0, a row past the end would put 0 * inf into the weight's gradient.
            inverse_rms = tl.where(row < rows, inverse_rms, 0.0)
        grad_x, normed = _gradients(
            x, grad, scale, inverse_rms, dot, x_ptr, weight_ptr, WIDTH, OFFSET
        )
        if grad_summed_ptr is not None:
            grad_x += grad_summed
        tl.store(tile_pointers(grad_x_ptr, row, WIDTH, column, ALIGN), grad_x.to(tl.float32), mask)
        grad_weight += grad * normed
    if partials_ptr is not None:
        if ROWS > 1:
            grad_weight = tl.sum(grad_weight, 0)
        column = column_indices(tl.program_id(0) % BLOCKS, WIDTH, ALIGN, 1, BLOCK)
        tl.store(partials_ptr + part.to(tl.int64) * WIDTH + column, grad_weight, column < WIDTH)


@triton.jit(do_not_specialize=["rows", "grad_normed_stride", "grad_summed_stride", "x_stride"])
def rms_norm_bwd_wide(
    grad_normed_ptr,
    grad_summed_ptr,
    x_ptr,
    weight_ptr,
    grad_x_ptr,
    partials_ptr,
    rows,
    grad_normed_stride,
    grad_summed_stride,
    x_stride,
    eps,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    OFFSET: tl.constexpr,
    SUMS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """As `rms_norm_bwd`, where registers hold the weight's gradient but not a row beside it.

    A program reads each of its rows twice, a block at a time. The second read hits in L1 or L2.
    """
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    part, parts = tl.program_id(0), tl.num_programs(0)
    gdc_wait(PDL)
    grad_weight = (tl.zeros((BLOCK,), SUMS),) * BLOCKS
    for index in range(part, rows, parts):
        row = row_indices(index, 1)
        if PDL:  # Memory then stays busy while this row is worked on.
            later = row + parts
            prefetch_rows(x_ptr + later * x_stride, 0, later < rows, WIDTH)
            prefetch_rows(grad_normed_ptr + later * grad_normed_stride, 0, later < rows, WIDTH)
            if grad_summed_ptr is not None:
                prefetch_rows(grad_summed_ptr + row * grad_summed_stride, 0, 1, WIDTH)
        squares, products = tl.zeros((BLOCK,), SUMS), tl.zeros((BLOCK,), SUMS)
        for block in tl.static_range(BLOCKS):
            column = column_indices(block, WIDTH, ALIGN, 1, BLOCK)
            x = load_tile(x_ptr, row, x_stride, column, column < WIDTH, ALIGN)
            grad = load_tile(
                grad_normed_ptr, row, grad_normed_stride, column, column < WIDTH, ALIGN
            )
            squares += x * x
            products += grad * _load_scale(weight_ptr, column, WIDTH, OFFSET) * x
        sum_squares, dot = tl.split(tl.sum(tl.join(squares, products), 0))
        inverse_rms = _inverse_rms(sum_squares, eps, WIDTH)
        totals = ()  # type: tuple[tl.tensor, ...]
        for block in tl.static_range(BLOCKS):
            column = column_indices(block, WIDTH, ALIGN, 1, BLOCK)
            mask = column < WIDTH
            x = _reload(x_ptr, row, x_stride, column, mask, ALIGN)
            grad = _reload(grad_normed_ptr, row, grad_normed_stride, column, mask, ALIGN)
            scale = _reload(weight_ptr, row, 0, column, mask, ALIGN)
            if OFFSET != 0:
                scale += OFFSET
            grad_x, normed = _gradients(
                x, grad, scale, inverse_rms, dot, x_ptr, weight_ptr, WIDTH, OFFSET
            )
            if grad_summed_ptr is not None:
                grad_x += load_tile(grad_summed_ptr, row, grad_summed_stride, column, mask, ALIGN)
            tl.store(
                tile_pointers(grad_x_ptr, row, WIDTH, column, ALIGN), grad_x.to(tl.float32), mask
            )
            totals += (grad_weight[block] + grad * normed,)
        grad_weight = totals
    if partials_ptr is not None:
        for block in tl.static_range(BLOCKS):
            column = column_indices(block, WIDTH, ALIGN, 1, BLOCK)
            place = partials_ptr + part.to(tl.int64) * WIDTH + column
            tl.store(place, grad_weight[block], column < WIDTH)


@triton.jit
def _reload(ptr, row, stride, column, mask, ALIGN: tl.constexpr):
    """Its hint also keeps the compiler from holding the first load's values in registers."""
    pointers = tile_pointers(ptr, row, stride, column, ALIGN)
    return tl.load(pointers, mask, 0.0, cache_modifier=".ca").to(tl.float32)


@triton.jit(do_not_specialize=["parts"])
def rms_norm_bwd_weight(
    partials_ptr,
    grad_weight_ptr,
    parts,
    WIDTH: tl.constexpr,
    SUMS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Sum the partial weight gradients in a fixed order, which atomics would not keep."""
    column = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gdc_wait(PDL)
    total = tl.zeros((ROWS, BLOCK), SUMS)
    for first in range(0, parts, ROWS):
        part = row_indices(first, ROWS)
        mask = tile_mask(part, parts, column[None, :], WIDTH, ROWS)
        total += tl.load(partials_ptr + part * WIDTH + column[None, :], mask, 0.0)
    tl.store(grad_weight_ptr + column, tl.sum(total, 0).to(tl.float32), column < WIDTH)


@triton.jit(do_not_specialize=["x_stride", "other_stride"])
def rms_norm_row_sums(
    x_ptr,
    other_ptr,
    weight_ptr,
    sums_ptr,
    x_stride,
    other_stride,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    OFFSET: tl.constexpr,
    SUMS: tl.constexpr,
    ROUND_SUM: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """For each wide row, store its sum of squares and its dot product with the scaled gradient.

    Given a weight, `other` is that gradient. Without one it is the residual, if there is any.
    """
    row = row_indices(tl.program_id(0), 1)
    gdc_wait(PDL)
    squares = tl.zeros((BLOCK,), SUMS)
    products = tl.zeros((BLOCK,), SUMS)
    for block in range((WIDTH + BLOCK - 1) // BLOCK):
        column = column_indices(block, WIDTH, ALIGN, 1, BLOCK)
        x = load_tile(x_ptr, row, x_stride, column, column < WIDTH, ALIGN)
        if other_ptr is not None:
            other = load_tile(other_ptr, row, other_stride, column, column < WIDTH, ALIGN)
            if weight_ptr is not None:
                products += other * _load_scale(weight_ptr, column, WIDTH, OFFSET) * x
            elif ROUND_SUM:
                x = _round_like(x + other, x_ptr)
            else:
                x += other
        squares += x * x
    tl.store(sums_ptr + 2 * row, tl.sum(squares))
    tl.store(sums_ptr + 2 * row + 1, tl.sum(products))
