"""The kernels behind `statistics.py`. The logits may be a chunk of the batch, from row `first`.

`smoothing` only says, by not being None, that the third statistic is wanted.
"""

import triton
import triton.language as tl

from ..runtime.pdl import gdc_wait
from .formulas import edges, label_logit, locate, row_sums, write_gradient


@triton.jit
def row_statistics_fwd(
    logits_ptr,
    label_ptr,
    weight_ptr,
    statistics_ptr,
    first,
    stride,
    ignore_index,
    smoothing,
    softcap,
    CLASSES: tl.constexpr,
    VECTOR: tl.constexpr,
    EDGES: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program reads a row, unless it is ignored."""
    place = locate(logits_ptr, tl.program_id(0).to(tl.int64), stride, CLASSES, VECTOR, EDGES)
    row = tl.program_id(0).to(tl.int64) + first
    gdc_wait(PDL)
    label = tl.load(label_ptr + row)
    log_sum = tl.zeros((), tl.float64)
    picked, weighted = log_sum, log_sum
    if label != ignore_index:
        picked = tl.where(label >= 0, label_logit(place, label, softcap, CLASSES), 0).to(tl.float64)
        top, total, _, weighted = row_sums(
            place, weight_ptr, softcap, smoothing is not None, CLASSES, VECTOR, EDGES, BLOCK, LANES
        )
        log_sum = top.to(tl.float64) + tl.log(total)
    tl.store(statistics_ptr + 3 * row, log_sum)
    tl.store(statistics_ptr + 3 * row + 1, picked)
    tl.store(statistics_ptr + 3 * row + 2, weighted)


@triton.jit
def row_statistics_bwd(
    logits_ptr,
    label_ptr,
    weight_ptr,
    statistics_ptr,
    grad_ptr,
    out_ptr,
    first,
    stride,
    ignore_index,
    smoothing,
    softcap,
    CLASSES: tl.constexpr,
    VECTOR: tl.constexpr,
    EDGES: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program writes a block of one row's gradient, which is laid out like the logits."""
    BLOCKS: tl.constexpr = (CLASSES + BLOCK - 1) // BLOCK
    row, block = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS
    place = locate(logits_ptr, row, stride, CLASSES, VECTOR, EDGES)
    out_ptr = locate(out_ptr, row, stride, CLASSES, VECTOR, EDGES)[0]
    row += first
    gdc_wait(PDL)
    label = tl.load(label_ptr + row)
    counted = label != ignore_index
    log_sum = tl.load(statistics_ptr + 3 * row)
    log_sum = tl.where(log_sum == float("-inf"), 0.0, log_sum)  # Every logit is -inf.
    # The powers are taken in fp32. Their factor makes up for rounding the shift.
    shift = log_sum.to(tl.float32)
    on_power = tl.load(grad_ptr + 3 * row, counted, 0.0) * tl.exp(shift.to(tl.float64) - log_sum)
    terms = (
        label,
        counted,
        shift,
        on_power.to(tl.float32),
        -tl.load(grad_ptr + 3 * row + 1, counted, 0.0).to(tl.float32),
        -tl.load(grad_ptr + 3 * row + 2, counted, 0.0).to(tl.float32),
    )
    offset = block * BLOCK + tl.arange(0, BLOCK)
    write_gradient(place, out_ptr, offset, offset < place[2], terms, weight_ptr, smoothing, softcap)
    if EDGES:
        if block == 0:
            outside, mask = edges(place, CLASSES, VECTOR)
            write_gradient(place, out_ptr, outside, mask, terms, weight_ptr, smoothing, softcap)
