"""The kernels around the GEMM of `fused_head`, which explains the method.

Each row of the batch has four fp32 `stats`, at the offsets below. A chunk starts at row `first`.
For each of a row's TILES, the GEMM leaves a summary: the sum of its powers but the label's, and its
largest logit. x and the weight are dense.
"""

import triton
import triton.language as tl

from ..runtime.pdl import gdc_wait
from .formulas import label_weight, loss_scales, store_record

STATS = tl.constexpr(4)
SHIFT = tl.constexpr(0)
"""What is taken off the logits. A row with no label has infinity, which makes every power 0."""
AGAIN = tl.constexpr(1)
"""In a chunk's first row, whether its GEMM must run again."""
PICKED = tl.constexpr(2)
"""The label's logit, as the GEMM rounded it."""
SCALE = tl.constexpr(3)
"""The factor from the powers to the logits' gradient."""

# Powers then stay within 2 ** 60 of 1, which leaves bf16 as much range again for the scaled x.
_REACH = tl.constexpr(41.0)


@triton.jit
def _scale_row(ptr, scale, out_ptr, K: tl.constexpr, BLOCK: tl.constexpr):
    for start in range(0, K, BLOCK):
        k = start + tl.arange(0, BLOCK)
        tl.store(out_ptr + k, tl.load(ptr + k, k < K).to(tl.float32) * scale, k < K)


@triton.jit
def head_label_logits(
    x_ptr,
    weight_ptr,
    target_ptr,
    stats_ptr,
    ignore_index,
    K: tl.constexpr,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program starts the stats of one row, with about its label's logit for the shift."""
    row = tl.program_id(0).to(tl.int64)
    gdc_wait(PDL)
    label = tl.load(target_ptr + row).to(tl.int64)
    known = (label != ignore_index) & (label >= 0) & (label < CLASSES)
    products = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, tl.where(known, K, 0), BLOCK):
        k = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * K + k, k < K, 0.0)
        weight = tl.load(weight_ptr + label * K + k, k < K, 0.0)
        products += x.to(tl.float32) * weight.to(tl.float32)
    guess = tl.where(known, tl.sum(products, 0), float("inf"))
    field = tl.arange(0, STATS)
    tl.store(stats_ptr + STATS * row + field, tl.where(field == SHIFT, guess, 0.0))


@triton.jit(do_not_specialize=["first"])
def head_check_shift(
    summaries_ptr, stats_ptr, first, TILES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    """A program makes a row's largest logit its shift, if the shift was far from that."""
    own = tl.program_id(0).to(tl.int64)
    stats_ptr += STATS * first.to(tl.int64)
    gdc_wait(PDL)
    tops = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, TILES, BLOCK):
        tile = start + tl.arange(0, BLOCK)
        summary_ptr = summaries_ptr + 2 * (own * TILES + tile)
        tops = tl.maximum(tops, tl.load(summary_ptr + 1, tile < TILES, float("-inf")))
    shift = tl.load(stats_ptr + STATS * own + SHIFT)
    top = tl.max(tops, 0)
    far = (shift < float("inf")) & (tl.abs(top - shift) > _REACH)
    tl.store(stats_ptr + STATS * own + SHIFT, top, far)
    tl.store(stats_ptr + AGAIN, 1.0, far)


@triton.jit(do_not_specialize=["first"])
def head_normalize(
    summaries_ptr,
    stats_ptr,
    target_ptr,
    records_ptr,
    losses_ptr,
    grad_ptr,
    powers_ptr,
    x_ptr,
    scaled_x_ptr,
    first,
    ignore_index,
    K: tl.constexpr,
    CLASSES: tl.constexpr,
    STRIDE: tl.constexpr,
    TILES: tl.constexpr,
    REDUCTION: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program finishes a row's loss. It makes any powers a multiple of their gradient."""
    own = tl.program_id(0).to(tl.int64)
    row = own + first
    stats_ptr += STATS * row
    gdc_wait(PDL)
    partial = tl.zeros((BLOCK,), tl.float64)
    for start in range(0, TILES, BLOCK):
        tile = start + tl.arange(0, BLOCK)
        partial += tl.load(summaries_ptr + 2 * (own * TILES + tile), tile < TILES, 0.0).to(
            tl.float64
        )
    others = tl.sum(partial, 0)
    label = tl.load(target_ptr + row).to(tl.int64)
    counted, mass = label != ignore_index, label_weight(None, label, CLASSES)
    shift = tl.load(stats_ptr + SHIFT).to(tl.float64)
    picked = tl.load(stats_ptr + PICKED).to(tl.float64) - shift
    total = others + tl.exp(picked)
    loss = tl.where(counted, mass * (tl.log(total) - picked), 0.0)
    zero = tl.zeros((), tl.float64)
    store_record(records_ptr, row, (zero, zero, zero, loss))  # Only the loss is read again.
    if losses_ptr is not None:
        tl.store(losses_ptr + row, loss)
    if powers_ptr is not None:
        # The label's term is by far the largest. The scale makes up for its rounding.
        rounded = others.to(tl.float32).to(powers_ptr.dtype.element_ty).to(tl.float32)
        tl.store(powers_ptr + own * STRIDE + label, -rounded, counted & (mass == 1))
        scale = loss_scales(records_ptr, grad_ptr, row, REDUCTION)[0] * mass / total
        scale *= tl.where(rounded > 0, others / rounded.to(tl.float64), 1.0)
        scale = tl.where(counted, scale, 0.0).to(tl.float32)
        tl.store(stats_ptr + SCALE, scale)
        if scaled_x_ptr is not None:
            _scale_row(x_ptr + own * K, scale, scaled_x_ptr + own * K, K, BLOCK)


@triton.jit(do_not_specialize=["first"])
def head_scale_rows(
    piece_ptr, stats_ptr, out_ptr, first, K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    """A program scales one row of a chunk's piece of x's gradient, into the whole."""
    own = tl.program_id(0).to(tl.int64)
    gdc_wait(PDL)
    scale = tl.load(stats_ptr + STATS * (own + first) + SCALE)
    _scale_row(piece_ptr + own * K, scale, out_ptr + (own + first) * K, K, BLOCK)
