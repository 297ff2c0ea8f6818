"""The FP8 linear layers in plain Triton, for any size and every GPU with FP8.

As in `fp8.kernels`, which explains a fold, the weights are dense. On few tokens they are the GEMM's
left operand. GEMM is a `moe.specs.Gemm` of one expert, and TILE a `tiles.Streamed`.
"""

import torch
import triton
import triton.language as tl

from ..fp8.formulas import finite_abs, scale_for
from ..fp8.kernels import operand, unfolded
from ..moe.formulas import SCALE_BLOCK
from ..moe.gating import hidden_values
from ..runtime.pdl import gdc_wait, gdc_wait_as_last
from ..runtime.rows import grouped_order
from .formulas import in_fp32, quantized, scale_stride

DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}

_GROUP_M = tl.constexpr(16)
_AMAX_BLOCK = tl.constexpr(4096)


@triton.jit
def _token_scales(x_ptr, x_stride, rows, token, K: tl.constexpr):
    """Find the scales of these tokens, in a program that has all the `rows`."""
    scales = tl.full(token.shape, 1.0, tl.float32)
    for row in range(rows):
        amax = tl.zeros((_AMAX_BLOCK,), tl.float32)
        for start in range(0, K, _AMAX_BLOCK):
            k = start + tl.arange(0, _AMAX_BLOCK)
            x = tl.load(x_ptr + tl.cast(row, tl.int64) * x_stride + k, k < K, 0.0)
            amax = tl.maximum(amax, finite_abs(x.to(tl.float32)))
        scales = tl.where(token == row, scale_for(tl.max(amax), True), scales)
    return scales


@triton.jit
def _k_range(GEMM: tl.constexpr, TILE: tl.constexpr):
    """Return where this program's share of K starts, and its number of steps."""
    STEP: tl.constexpr = TILE.fold * TILE.block_k
    STEPS: tl.constexpr = (GEMM.k + STEP * TILE.splits - 1) // (STEP * TILE.splits)
    return (tl.program_id(1) * (STEPS * STEP) if TILE.splits > 1 else 0), STEPS


@triton.jit
def _is_gate(ROWS: tl.constexpr):
    """A thread holds rows that are eight apart. So gate and up rows take turns in eights."""
    return tl.arange(0, ROWS) % 16 < 8


@triton.jit
def _block_scales(scale_ptrs, left, group, ROWS: tl.constexpr, GEMM, TILE):
    """Return each row's scale. A tile's rows lie in one block, so only a fold needs several."""
    if TILE.fold > 1:
        group += tl.arange(0, ROWS) // TILE.channels
    offset = left // SCALE_BLOCK * GEMM.row_scale_stride + tl.minimum(
        group, GEMM.x_scale_stride - 1
    )
    gate, up = in_fp32(tl.load(scale_ptrs[0] + offset)), in_fp32(tl.load(scale_ptrs[1] + offset))
    return tl.where(_is_gate(ROWS), gate, up)


@triton.jit
def _product(weight, values, acc, TOKENS_LEFT: tl.constexpr):
    return tl.dot(values, weight.T, acc) if TOKENS_LEFT else tl.dot(weight, values.T, acc)


@triton.jit
def _scales(weight_scale, x_scale, TOKENS_LEFT: tl.constexpr):
    if TOKENS_LEFT:
        return x_scale[:, None] * weight_scale[None, :]
    else:
        return weight_scale[:, None] * x_scale[None, :]


@triton.jit
def _gemm(x, weights, GEMM, TILE, NATIVE: tl.constexpr, PDL: tl.constexpr):
    """Return the [channels, tokens] accumulators, with all scales applied.

    Weights and scales come in pairs, of the gate and up, or else of one layer twice. Each row of
    the folded tile has a `channel` that exists, from the `left` one on. Without scales, x is
    quantised here. `fp8.formulas.requantized` says why K is also a run-time value.
    """
    x_ptr, x_scale_ptr, x_stride, first_token, rows, run_time_k = x
    weight_ptrs, scale_ptrs, left, channel = weights
    FOLD: tl.constexpr = TILE.fold
    TOKENS: tl.constexpr = TILE.tokens
    ROWS: tl.constexpr = TILE.channels * FOLD
    STEP: tl.constexpr = FOLD * TILE.block_k
    PART: tl.constexpr = SCALE_BLOCK if GEMM.blocks else TILE.block_k
    # A thread has two rows of the accumulators and many columns, each with a scale to load.
    TOKENS_LEFT: tl.constexpr = TOKENS >= 64
    x_fold = tl.arange(0, TOKENS * FOLD) // TOKENS
    token = first_token + tl.arange(0, TOKENS * FOLD) % TOKENS
    weight_k = tl.arange(0, ROWS)[:, None] // TILE.channels * PART + tl.arange(0, PART)[None, :]
    starts = (
        tl.where(_is_gate(ROWS), weight_ptrs[0], weight_ptrs[1]) + channel.to(tl.int64) * GEMM.k
    )
    if GEMM.k % 16 == 0:  # Triton 3.9 forgets the weights' alignment in the choice between them.
        starts = tl.multiple_of(starts, 16)
    pointers = starts[:, None] + weight_k
    xs, x_k, exists = operand(x_ptr, x_stride, first_token, rows, TOKENS, FOLD, PART)
    gdc_wait(PDL, LAUNCH_DEPENDENTS=not GEMM.stacked)
    if x_scale_ptr is not None:
        x_scales = x_scale_ptr + tl.minimum(token, rows - 1)
    elif not GEMM.blocks:
        x_scale = _token_scales(x_ptr, x_stride, rows, token, GEMM.k)
    acc = tl.zeros((TOKENS, ROWS) if TOKENS_LEFT else (ROWS, TOKENS * FOLD), tl.float32)
    running = tl.zeros_like(acc)
    first, steps = _k_range(GEMM, TILE)
    for step in tl.range(0, steps, num_stages=TILE.stages):
        for part in tl.static_range(0, STEP, FOLD * PART):
            start = first + step * STEP + part
            if GEMM.k % (STEP * TILE.splits) == 0:
                weight, values = tl.load(pointers + start), tl.load(xs + start, exists, 0.0)
            else:
                weight = tl.load(pointers + start, weight_k < GEMM.k - start, 0.0)
                values = tl.load(xs + start, exists & (x_k < run_time_k - start), 0.0)
            if x_scale_ptr is None:
                values = values.to(tl.float32)
                if GEMM.blocks:
                    x_scale = scale_for(tl.max(finite_abs(values), 1), True)
                values = quantized(values, x_scale[:, None], NATIVE)
            if GEMM.blocks:
                group = start // SCALE_BLOCK
                weight_scale = _block_scales(scale_ptrs, left, group, ROWS, GEMM, TILE)
                if x_scale_ptr is not None:
                    own = tl.minimum(group + x_fold, GEMM.x_scale_stride - 1)
                    x_scale = tl.load(x_scales + own * scale_stride(rows))
                scale = _scales(weight_scale, x_scale, TOKENS_LEFT)
                acc += _product(weight, values, None, TOKENS_LEFT) * scale
            else:
                running = _product(weight, values, running, TOKENS_LEFT)
                if step % TILE.promote_every == TILE.promote_every - 1:
                    acc, running = acc + running, tl.zeros_like(acc)
    if not GEMM.blocks:
        if x_scale_ptr is not None:
            x_scale = tl.load(x_scales)
        scales = tl.where(_is_gate(ROWS), scale_ptrs[0], scale_ptrs[1])
        weight_scale = in_fp32(tl.load(scales + channel * GEMM.row_scale_stride))
        acc = (acc + running) * _scales(weight_scale, x_scale, TOKENS_LEFT)
    return acc.T if TOKENS_LEFT else unfolded(acc, FOLD)


@triton.jit
def _corner(rows, ACROSS: tl.constexpr, TILE: tl.constexpr):
    """Return the program's first token, and its tile along the channels."""
    row, column = grouped_order(tl.program_id(0), tl.cdiv(rows, TILE.tokens), ACROSS, _GROUP_M)
    return row.to(tl.int64) * TILE.tokens, column


@triton.constexpr_function
def _tiles_before(widths, layer, channels):
    return sum(-(-width // channels) for width in widths[:layer])


@triton.jit(do_not_specialize=["rows"])
def fp8_linear_streamed(
    x_ptr,
    x_scale_ptr,
    weight_ptr,
    second_weight_ptr,
    third_weight_ptr,
    scale_ptr,
    second_scale_ptr,
    third_scale_ptr,
    bias_ptr,
    second_bias_ptr,
    third_bias_ptr,
    out_ptr,
    rows,
    k,
    x_stride,
    WIDTHS: tl.constexpr,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
    NATIVE: tl.constexpr,
    PDL: tl.constexpr,
):
    """Up to three layers of these WIDTHS. Their results follow each other, for each split of K."""
    CHANNELS: tl.constexpr = TILE.channels
    first_token, tile = _corner(rows, _tiles_before(WIDTHS, 3, CHANNELS), TILE)
    left, width = tile * CHANNELS, WIDTHS[0]
    for layer in tl.static_range(1, len(WIDTHS)):
        start = (tile - _tiles_before(WIDTHS, layer, CHANNELS)) * CHANNELS
        own = start >= 0
        left, width = tl.where(own, start, left), tl.where(own, WIDTHS[layer], width)
        out_ptr += tl.where(own, WIDTHS[layer - 1], 0).to(tl.int64) * rows
        weight_ptr = tl.where(
            own, second_weight_ptr if layer == 1 else third_weight_ptr, weight_ptr
        )
        scale_ptr = tl.where(own, second_scale_ptr if layer == 1 else third_scale_ptr, scale_ptr)
        if bias_ptr is not None:
            bias_ptr = tl.where(own, second_bias_ptr if layer == 1 else third_bias_ptr, bias_ptr)
    folded = tl.minimum(left + tl.arange(0, CHANNELS * TILE.fold) % CHANNELS, width - 1)
    x = x_ptr, x_scale_ptr, x_stride, first_token, rows, k
    weights = (weight_ptr, weight_ptr), (scale_ptr, scale_ptr), left, folded
    acc = _gemm(x, weights, GEMM, TILE, NATIVE, PDL)
    channel = left + tl.arange(0, CHANNELS)[:, None]
    token = first_token + tl.arange(0, TILE.tokens)[None, :]
    if bias_ptr is not None:
        end = tl.where(tl.program_id(1) == 0, width, 0)  # Only the first split adds it.
        acc += tl.load(bias_ptr + channel, channel < end, 0.0).to(tl.float32)
    out_ptr += tl.program_id(1).to(tl.int64) * rows * GEMM.width
    tl.store(out_ptr + token * width + channel, acc, (channel < width) & (token < rows))


@triton.jit
def fp8_linear_sum(
    partials_ptr, out_ptr, size, SPLITS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    """Add up the results of split-K, in a fixed order."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    gdc_wait_as_last(PDL)
    for _ in tl.static_range(SPLITS):
        total += tl.load(partials_ptr + index, index < size)
        partials_ptr += size
    tl.store(out_ptr + index, total, index < size)


@triton.jit(do_not_specialize=["rows"])
def fp8_gated_streamed(
    x_ptr,
    x_scale_ptr,
    gate_ptr,
    gate_scale_ptr,
    up_ptr,
    up_scale_ptr,
    hidden_ptr,
    hidden_scale_ptr,
    rows,
    k,
    x_stride,
    DTYPE: tl.constexpr,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
    NATIVE: tl.constexpr,
    PDL: tl.constexpr,
):
    """Both projections and the activation. Given `hidden_scale_ptr`, it quantises the results."""
    COLUMNS: tl.constexpr = TILE.channels // 2
    ACROSS: tl.constexpr = (GEMM.width + COLUMNS - 1) // COLUMNS
    first_token, tile = _corner(rows, ACROSS, TILE)
    left = tile * COLUMNS
    index = tl.arange(0, TILE.channels * TILE.fold) % TILE.channels
    folded = tl.minimum(left + index // 16 * 8 + index % 8, GEMM.width - 1)
    weights = (gate_ptr, up_ptr), (gate_scale_ptr, up_scale_ptr), left, folded
    x = x_ptr, x_scale_ptr, x_stride, first_token, rows, k
    both = _gemm(x, weights, GEMM, TILE, NATIVE, PDL).to(DTYPE)
    gdc_wait(PDL)  # Any sooner, the next GEMM's CTAs would crowd onto the SMs that are idle.
    both = both.reshape((COLUMNS // 8, 2, 8, TILE.tokens)).permute((0, 2, 3, 1))
    gate, up = both.reshape((COLUMNS, TILE.tokens, 2)).split()
    hidden = hidden_values(gate, up, GEMM)
    token = first_token + tl.arange(0, TILE.tokens)
    if hidden_scale_ptr is not None:  # Columns past the end repeat the last, so the amax is right.
        hidden = hidden.to(tl.float32)
        scale = scale_for(tl.max(finite_abs(hidden), 0), True)
        tl.store(hidden_scale_ptr + tile * scale_stride(rows) + token, scale, token < rows)
        hidden = quantized(hidden, scale[None, :], NATIVE)
    column = left + tl.arange(0, COLUMNS)[:, None]
    mask = (column < GEMM.width) & (token < rows)[None, :]
    tl.store(hidden_ptr + token[None, :] * GEMM.width + column, hidden, mask)
