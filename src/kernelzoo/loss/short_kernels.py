"""The head's GEMMs for a batch of at most ROWS rows, each one pass over the weight.

All tensors are dense, and a row of logits is padded to STRIDE.
"""

import triton
import triton.language as tl

from ..runtime.pdl import gdc_wait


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
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program takes a BLOCK of classes, which divides STRIDE. The padding becomes zeros."""
    row, label = tl.arange(0, ROWS), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gdc_wait(PDL)
    acc = tl.zeros((BLOCK, ROWS), tl.float32)
    for first in range(0, HIDDEN, BLOCK_K):
        column = first + tl.arange(0, BLOCK_K)
        x = _load(x_ptr, row, rows, column, HIDDEN)
        acc = tl.dot(_load(weight_ptr, label, CLASSES, column, HIDDEN), x.T, acc)
    acc = tl.where(label[:, None] < CLASSES, acc, 0.0)
    place = row[None, :].to(tl.int64) * STRIDE + label[:, None]
    tl.store(logits_ptr + place, acc, row[None, :] < rows)


@triton.jit(do_not_specialize=["rows"])
def head_input_shares(
    grad_logits_ptr,
    weight_ptr,
    partials_ptr,
    rows,
    CLASSES: tl.constexpr,
    HIDDEN: tl.constexpr,
    STRIDE: tl.constexpr,
    SPLIT_K: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
):
    """Split-K over the classes: one partial sum of BLOCK columns of x's gradient."""
    row, column = tl.arange(0, ROWS), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    split = tl.program_id(1)
    gdc_wait(PDL)
    acc = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(split * BLOCK_K, CLASSES, SPLIT_K * BLOCK_K):
        label = tl.multiple_of(first, BLOCK_K) + tl.arange(0, BLOCK_K)
        grad = _load(grad_logits_ptr, row, rows, label, STRIDE)
        acc = tl.dot(grad, _load(weight_ptr, label, CLASSES, column, HIDDEN), acc)
    place = (row[:, None] * SPLIT_K + split) * HIDDEN + column[None, :]
    tl.store(partials_ptr + place, acc, (row[:, None] < rows) & (column[None, :] < HIDDEN))


@triton.jit
def head_input_gradient(
    partials_ptr,
    grad_x_ptr,
    HIDDEN: tl.constexpr,
    SPLIT_K: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    row, column = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gdc_wait(PDL)
    own = partials_ptr + row * SPLIT_K * HIDDEN
    total = tl.sum(_load(own, tl.arange(0, MOST_SPLITS), SPLIT_K, column, HIDDEN), 0)
    tl.store(grad_x_ptr + row * HIDDEN + column, total, column < HIDDEN)
