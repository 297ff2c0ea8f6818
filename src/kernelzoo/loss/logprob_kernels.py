"""The kernel behind `linear_logprobs`. Its logits are a chunk of the batch, from row `first`.

Rows start on whole 16-byte vectors. A lane is a thread, which keeps its own running maximum and
sums, so a row's loop needs no barrier.
"""

import triton
import triton.language as tl

from ..runtime.pdl import gdc_wait
from .formulas import LOG2_E, LOWEST, capped_with_slope


@triton.jit
def _load(row_ptr, column, softcap, CLASSES: tl.constexpr, VECTOR: tl.constexpr):
    """Return the capped logits in fp32, with -inf past the end, and the cap's slope."""
    logits = tl.load(row_ptr + column, column < (CLASSES + VECTOR - 1) // VECTOR * VECTOR, 0.0)
    if softcap is None:
        values, slope = logits.to(tl.float32), 1.0
    else:
        values, slope = capped_with_slope(logits, softcap)
    return tl.where(column < CLASSES, values, float("-inf")), slope


@triton.jit
def _below(values, top, scale):
    """Return (values - top) * scale and its exponential. The floor keeps 0 * -inf away."""
    gap = (values - top) * scale
    gap = tl.where(gap < -200.0, -200.0, gap)
    return gap, tl.exp2(gap * LOG2_E)


@triton.jit(do_not_specialize=["first"])
def row_logprobs(
    logits_ptr,
    target_ptr,
    grad_logprob_ptr,
    grad_entropy_ptr,
    logprob_ptr,
    entropy_ptr,
    argmax_ptr,
    moments_ptr,
    first,
    ignore_index,
    scale,
    softcap,
    GRADIENT: tl.constexpr,
    CLASSES: tl.constexpr,
    STRIDE: tl.constexpr,
    VECTOR: tl.constexpr,
    LANES: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program reads a row. With GRADIENT it reads it again, from L2, and overwrites it.

    `scale` is one over the temperature. The log-probability's gradient is 1 unless it is given.
    """
    row_ptr = logits_ptr + tl.program_id(0).to(tl.int64) * STRIDE
    row = tl.program_id(0).to(tl.int64) + first
    lane = tl.arange(0, LANES) * VECTOR
    offset = lane[:, None] + tl.arange(0, VECTOR)[None, :]
    tops, places = tl.full((LANES,), LOWEST, tl.float32), lane
    zeros = tl.zeros((LANES,), tl.float32)
    totals, weighted, squares, sums = zeros, zeros, zeros, zeros
    gdc_wait(PDL)
    for start in tl.range(0, CLASSES, LANES * VECTOR, num_stages=STAGES):
        values = _load(row_ptr, start + offset, softcap, CLASSES, VECTOR)[0]
        raised = tl.maximum(tops, tl.max(values, 1))
        places = tl.where(raised > tops, start + lane, places)
        shift, decay = _below(tops, raised, scale)
        gap, power = _below(values, raised[:, None], scale)
        weighted = decay * (weighted + shift * totals) + tl.sum(power * gap, 1)
        totals = decay * totals + tl.sum(power, 1)
        squares = decay * decay * squares + tl.sum(power * power, 1)
        sums += tl.sum(tl.where(start + offset < CLASSES, values, 0.0), 1)
        tops = raised
    top = tl.max(tops, 0)
    shift, decay = _below(tops, top, scale)
    total = tl.sum((decay * totals).to(tl.float64), 0)
    mean_gap = tl.sum((decay * (weighted + shift * totals)).to(tl.float64), 0) / total
    target = tl.load(target_ptr + row)
    counted, known = target != ignore_index, (target >= 0) & (target < CLASSES)
    if logprob_ptr is not None:
        picked = _load(row_ptr, tl.where(known, target, 0), softcap, CLASSES, VECTOR)[0]
        logprob = (picked.to(tl.float64) - top.to(tl.float64)) * scale - tl.log(total)
        tl.store(logprob_ptr + row, tl.where(counted, tl.where(known, logprob, float("nan")), 0.0))
        tl.store(entropy_ptr + row, tl.log(total) - mean_gap)
        near = tl.min(tl.where(tops == top, places, CLASSES), 0) + tl.arange(0, VECTOR)
        is_top = _load(row_ptr, near, softcap, CLASSES, VECTOR)[0] == top
        tl.store(argmax_ptr + row, tl.min(tl.where(is_top, near, CLASSES - 1), 0))
        tl.store(moments_ptr + 2 * row, tl.sum(sums, 0) * (scale / CLASSES))
        square = tl.sum(decay * decay * squares, 0).to(tl.float64)
        tl.store(moments_ptr + 2 * row + 1, tl.log(square / (total * total)))
    if GRADIENT:
        on_label = scale if grad_logprob_ptr is None else tl.load(grad_logprob_ptr + row) * scale
        on_label = tl.where(counted, tl.where(known, on_label, float("nan")), 0.0)
        on_power, on_gap = -on_label.to(tl.float64) / total, 0.0
        if grad_entropy_ptr is not None:
            on_gap = -(tl.load(grad_entropy_ptr + row) * scale).to(tl.float64) / total
            on_power, on_gap = on_power - on_gap * mean_gap, on_gap.to(tl.float32)
        on_power, label = on_power.to(tl.float32), tl.where(known, target, -1).to(tl.int32)
        tl.debug_barrier()  # Every thread has read the label's logit and the largest ones.
        for start in tl.range(0, CLASSES, LANES * VECTOR, num_stages=STAGES):
            column = start + offset
            values, slope = _load(row_ptr, column, softcap, CLASSES, VECTOR)
            gap, power = _below(values, top, scale)
            if grad_entropy_ptr is None:
                grad = tl.where(counted, power * on_power, 0.0)
            else:
                grad = power * (on_power + on_gap * gap)
            grad = tl.where(column == label, grad + on_label, grad) * slope
            tl.store(row_ptr + column, grad, column < (CLASSES + VECTOR - 1) // VECTOR * VECTOR)
