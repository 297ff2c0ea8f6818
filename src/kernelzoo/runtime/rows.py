"""Device functions for kernels that work on tiles of ROWS rows by BLOCK columns.

A tile of one row has one axis. Given a second axis of length 1, Triton picks layouts that
disagree and converts between them through shared memory.
"""

import triton
import triton.language as tl


@triton.jit
def row_indices(first, ROWS: tl.constexpr):
    """Return 64-bit row numbers that broadcast against `column_indices`."""
    if ROWS == 1:
        return tl.cast(first, tl.int64)
    else:
        return tl.cast(first, tl.int64) + tl.arange(0, ROWS)[:, None]


@triton.jit
def column_indices(
    block, WIDTH: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    """Return column numbers in the tile's full shape, so that all its loads share a layout."""
    column = tl.arange(0, BLOCK)
    if WIDTH > BLOCK:
        column += tl.cast(block, tl.int64) * BLOCK
    if ALIGN < 8:
        # Or an aligned vector, such as a weight, gives loads a layout that stores cannot use.
        column = tl.max_contiguous(column, ALIGN)
    if ROWS > 1:
        column = tl.broadcast_to(column[None, :], (ROWS, BLOCK))
    return column


@triton.jit
def tile_mask(row, rows, column, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    mask = column < WIDTH
    if ROWS > 1:
        mask = mask & (row < rows)
    return mask


@triton.jit
def tile_pointers(ptr, row, stride, column, ALIGN: tl.constexpr):
    """ALIGN divides the stride. Triton itself only notices multiples of 16."""
    return ptr + row * (stride // ALIGN) * ALIGN + column


@triton.jit
def load_tile(ptr, row, stride, column, mask, ALIGN: tl.constexpr):
    return tl.load(tile_pointers(ptr, row, stride, column, ALIGN), mask, 0.0).to(tl.float32)


@triton.jit
def sum_rows(values, ROWS: tl.constexpr):
    """Sum over a tile's columns, into the shape of `row_indices`."""
    if ROWS == 1:
        return tl.sum(values, 0)
    else:
        return tl.sum(values, 1, keep_dims=True)


@triton.jit
def load_k_step(operand, start, K: tl.constexpr, STRIDE: tl.constexpr):
    """Load one K step of a GEMM operand, given as its first step's pointers, K indices and mask."""
    pointers, k, mask = operand
    if K % STRIDE != 0:
        mask = mask & (k < K - start)
    return tl.load(pointers + start, mask, 0.0)


@triton.jit
def grouped_order(tile, row_tiles, column_tiles, group_m):
    """Run down `group_m` row tiles, then across, so that CTAs in flight share operands in L2."""
    first = tile // (group_m * column_tiles) * group_m
    height = tl.minimum(row_tiles - first, group_m)
    within = tile - first * column_tiles
    return first + within % height, within // height
