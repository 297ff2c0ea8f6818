"""The head's products for a batch of at most ROWS rows, each one pass over the weight.

All tensors are dense, and a row of logits is padded to STRIDE.
"""

import triton
import triton.language as tl

from ..runtime.overlap import await_inputs


@triton.jit
def _load(ptr, row, rows, column, WIDTH: tl.constexpr):
    mask = (row[:, None] < rows) & (column[None, :] < WIDTH)
    return tl.load(ptr + row[:, None].to(tl.int64) * WIDTH + column[None, :], mask, 0.0)


@triton.jit(do_not_specialize=["rows"])
def head_logits(
    x_ptr,
    weight_ptr,
    logits_ptr,
    rows,
    CLASSES: tl.constexpr,
    HIDDEN: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """A program takes a BLOCK of classes, which divides STRIDE. The padding becomes zeros."""
    row, label = tl.arange(0, ROWS), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(OVERLAP)
    sums = tl.zeros((BLOCK, ROWS), tl.float32)
    for first in range(0, HIDDEN, STEP):
        column = first + tl.arange(0, STEP)
        x = _load(x_ptr, row, rows, column, HIDDEN)
        sums = tl.dot(_load(weight_ptr, label, CLASSES, column, HIDDEN), x.T, sums)
    sums = tl.where(label[:, None] < CLASSES, sums, 0.0)
    place = row[None, :].to(tl.int64) * STRIDE + label[:, None]
    tl.store(logits_ptr + place, sums, row[None, :] < rows)


@triton.jit(do_not_specialize=["rows"])
def head_input_shares(
    grad_logits_ptr,
    weight_ptr,
    shares_ptr,
    rows,
    CLASSES: tl.constexpr,
    HIDDEN: tl.constexpr,
    STRIDE: tl.constexpr,
    SHARES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """A program adds up a share of the classes, for a BLOCK of the columns of x's gradient."""
    row, column = tl.arange(0, ROWS), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    share = tl.program_id(1)
    await_inputs(OVERLAP)
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(share * STEP, CLASSES, SHARES * STEP):
        label = tl.multiple_of(first, STEP) + tl.arange(0, STEP)
        grad = _load(grad_logits_ptr, row, rows, label, STRIDE)
        sums = tl.dot(grad, _load(weight_ptr, label, CLASSES, column, HIDDEN), sums)
    place = (row[:, None] * SHARES + share) * HIDDEN + column[None, :]
    tl.store(shares_ptr + place, sums, (row[:, None] < rows) & (column[None, :] < HIDDEN))


@triton.jit
def head_input_gradient(
    shares_ptr,
    grad_x_ptr,
    HIDDEN: tl.constexpr,
    SHARES: tl.constexpr,
    MOST_SHARES: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    row, column = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(OVERLAP)
    own = shares_ptr + row * SHARES * HIDDEN
    total = tl.sum(_load(own, tl.arange(0, MOST_SHARES), SHARES, column, HIDDEN), 0)
    tl.store(grad_x_ptr + row * HIDDEN + column, total, column < HIDDEN)
