"""The cross-entropy kernels. `records.py` lays out what they keep for each row.

The logits may be a chunk of the batch, starting at row `first`. All else is of the whole batch.
"""

import triton
import triton.language as tl

from ..runtime.pdl import gdc_wait
from .formulas import (
    edges,
    gradient_terms,
    label_weight,
    load_record,
    locate,
    loss_scales,
    penalty,
    scan,
    store_record,
    write_gradient,
)


@triton.jit
def cross_entropy_fwd(
    logits_ptr,
    target_ptr,
    weight_ptr,
    records_ptr,
    losses_ptr,
    first,
    stride,
    ignore_index,
    smoothing,
    softcap,
    z_loss,
    CLASSES: tl.constexpr,
    VECTOR: tl.constexpr,
    EDGES: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program reads a row, unless it is ignored. `losses_ptr` is for unreduced losses."""
    place = locate(logits_ptr, tl.program_id(0).to(tl.int64), stride, CLASSES, VECTOR, EDGES)
    row = tl.program_id(0).to(tl.int64) + first
    gdc_wait(PDL)
    label = tl.load(target_ptr + row).to(tl.int64)
    loss = tl.zeros((), tl.float64)
    if label != ignore_index:
        record = scan(
            place, label, weight_ptr, smoothing, softcap, CLASSES, VECTOR, EDGES, BLOCK, LANES
        )
        store_record(records_ptr, row, record)
        loss = record[3]
        if z_loss is not None:
            loss += penalty(record[0], record[1], z_loss)
    else:
        store_record(records_ptr, row, (loss, loss, loss, loss))
    if losses_ptr is not None:
        tl.store(losses_ptr + row, loss)


@triton.jit
def cross_entropy_reduce(
    target_ptr,
    weight_ptr,
    records_ptr,
    loss_ptr,
    rows,
    ignore_index,
    z_loss,
    CLASSES: tl.constexpr,
    REDUCTION: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """One program counts the labels, and with a `loss_ptr` adds up the rows in a fixed order."""
    gdc_wait(PDL)
    weights, counts = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    losses, penalties = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    for start in range(0, rows, BLOCK):
        row = tl.arange(0, BLOCK).to(tl.int64) + start
        label = tl.load(target_ptr + row, row < rows, 0).to(tl.int64)
        counted = (row < rows) & (label != ignore_index)
        counts += counted.to(tl.float64)
        if weight_ptr is not None:
            known = (label >= 0) & (label < CLASSES)
            weights += tl.where(counted & known, label_weight(weight_ptr, label, CLASSES), 0.0)
        if loss_ptr is not None:
            ptr = records_ptr + 4 * (row + 1)
            losses += tl.load(ptr + 3, row < rows, 0.0)
            if z_loss is not None:
                top, log_total = tl.load(ptr, row < rows, 0.0), tl.load(ptr + 1, row < rows, 0.0)
                penalties += penalty(top, log_total, z_loss)
    per_row = 1 / tl.sum(counts, 0)
    per_weight = per_row if weight_ptr is None else 1 / tl.sum(weights, 0)
    field = tl.arange(0, 4)
    tl.store(records_ptr + field, tl.where(field == 0, per_weight, per_row))
    if loss_ptr is not None:
        loss = tl.sum(losses, 0) * (per_weight if REDUCTION == "mean" else 1)
        if z_loss is not None:
            loss += tl.sum(penalties, 0) * (per_row if REDUCTION == "mean" else 1)
        tl.store(loss_ptr, loss)


@triton.jit
def cross_entropy_bwd(
    logits_ptr,
    target_ptr,
    weight_ptr,
    records_ptr,
    grad_ptr,
    out_ptr,
    stride,
    out_stride,
    ignore_index,
    smoothing,
    softcap,
    z_loss,
    CLASSES: tl.constexpr,
    REDUCTION: tl.constexpr,
    VECTOR: tl.constexpr,
    EDGES: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program writes a block of one row's gradient, which may go where its logits were.

    VECTOR divides the difference between the strides.
    """
    BLOCKS: tl.constexpr = (CLASSES + BLOCK - 1) // BLOCK
    # From the end, which the forward pass has left in L2.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    row, block = (program // BLOCKS).to(tl.int64), program % BLOCKS
    place = locate(logits_ptr, row, stride, CLASSES, VECTOR, EDGES)
    out_ptr = locate(out_ptr, row, out_stride, CLASSES, VECTOR, EDGES)[0]
    offset = block * BLOCK + tl.arange(0, BLOCK)
    gdc_wait(PDL)
    label = tl.load(target_ptr + row).to(tl.int64)
    record = load_record(records_ptr, row)
    scales = loss_scales(records_ptr, grad_ptr, row, REDUCTION)
    counted = label != ignore_index
    terms = gradient_terms(record, scales, label, counted, weight_ptr, smoothing, z_loss, CLASSES)
    write_gradient(place, out_ptr, offset, offset < place[2], terms, weight_ptr, smoothing, softcap)
    if EDGES:
        if block == 0:
            outside, mask = edges(place, CLASSES, VECTOR)
            write_gradient(place, out_ptr, outside, mask, terms, weight_ptr, smoothing, softcap)


@triton.jit
def cross_entropy_fwd_bwd(
    logits_ptr,
    target_ptr,
    records_ptr,
    grad_ptr,
    first,
    stride,
    ignore_index,
    smoothing,
    softcap,
    z_loss,
    CLASSES: tl.constexpr,
    REDUCTION: tl.constexpr,
    VECTOR: tl.constexpr,
    EDGES: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program replaces a row of logits by its gradient. L2 keeps the row between the passes."""
    BLOCKS: tl.constexpr = (CLASSES + BLOCK - 1) // BLOCK
    place = locate(logits_ptr, tl.program_id(0).to(tl.int64), stride, CLASSES, VECTOR, EDGES)
    row = tl.program_id(0).to(tl.int64) + first
    gdc_wait(PDL)
    label = tl.load(target_ptr + row).to(tl.int64)
    zero = tl.zeros((), tl.float64)
    record, counted = (zero, zero, zero, zero), label != ignore_index
    if counted:
        record = scan(place, label, None, smoothing, softcap, CLASSES, VECTOR, EDGES, BLOCK, LANES)
    store_record(records_ptr, row, record)
    scales = loss_scales(records_ptr, grad_ptr, row, REDUCTION)
    terms = gradient_terms(record, scales, label, counted, None, smoothing, z_loss, CLASSES)
    tl.debug_barrier()  # Every thread has read the label's logit before one overwrites it.
    for block in range(BLOCKS):
        offset = (BLOCKS - 1 - block) * BLOCK + tl.arange(0, BLOCK)
        write_gradient(place, place[0], offset, offset < place[2], terms, None, smoothing, softcap)
    if EDGES:
        outside, mask = edges(place, CLASSES, VECTOR)
        write_gradient(place, place[0], outside, mask, terms, None, smoothing, softcap)


@triton.jit
def rescale_gradient(ptr, grad_ptr, expected_ptr, size, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """Multiply by `grad` over `expected`. Where they are equal, as is usual, nothing is read."""
    gdc_wait(PDL)
    grad = tl.load(grad_ptr)
    expected = 1.0 if expected_ptr is None else tl.load(expected_ptr)
    if grad != expected:
        ratio = grad if expected_ptr is None else tl.div_rn(grad, expected)
        for block in range(tl.program_id(0), tl.cdiv(size, BLOCK), tl.num_programs(0)):
            offset = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
            values = tl.load(ptr + offset, offset < size).to(tl.float32)
            tl.store(ptr + offset, values * ratio, offset < size)
