"""Plain Triton kernels of the FP8 feed-forward block, for any size and every GPU with FP8.

Weights are dense, and are each GEMM's left operand. On Hopper that operand must have 64 rows, or
Triton falls back to fp16. A tile with fewer CHANNELS makes up the rows with a FOLD: it stacks that
many ranges of K for each channel and each token, and keeps the output blocks whose ranges match.
"""

import triton
import triton.language as tl

from ..runtime.pdl import gdc_wait, prefetch_span
from ..runtime.rows import load_k_step
from .formulas import hidden_values, output_values, requantized

_GROUP_M = tl.constexpr(16)


@triton.jit
def _corner(rows, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TOKENS: tl.constexpr):
    """Run down _GROUP_M token tiles, then across, so that programs in flight share L2 lines."""
    ACROSS: tl.constexpr = (WIDTH + CHANNELS - 1) // CHANNELS
    first = tl.program_id(0) // (_GROUP_M * ACROSS) * _GROUP_M
    height = tl.minimum(tl.cdiv(rows, TOKENS) - first, _GROUP_M)
    within = tl.program_id(0) - first * ACROSS
    return (first + within % height).to(tl.int64) * TOKENS, (within // height).to(
        tl.int64
    ) * CHANNELS


@triton.jit
def operand(
    ptr, stride, first, end, COUNT: tl.constexpr, FOLD: tl.constexpr, BLOCK_K: tl.constexpr
):
    """Return the pointers, K indices and row mask of an operand's first K step."""
    index = tl.arange(0, COUNT * FOLD)[:, None]
    row = first + index % COUNT
    k = tl.arange(0, BLOCK_K)[None, :]
    if FOLD > 1:
        k += index // COUNT * BLOCK_K
    return ptr + row * stride + k, k, row < end


@triton.jit
def unfolded(acc, FOLD: tl.constexpr):
    """Add up the blocks of a folded GEMM whose ranges of K match."""
    CHANNELS: tl.constexpr = acc.shape[0] // FOLD
    TOKENS: tl.constexpr = acc.shape[1] // FOLD
    if FOLD > 1:
        row, column = tl.arange(0, CHANNELS * FOLD), tl.arange(0, TOKENS * FOLD)
        matching = tl.where(row[:, None] // CHANNELS == column[None, :] // TOKENS, acc, 0.0)
        acc = tl.sum(tl.sum(matching.reshape((FOLD, CHANNELS, FOLD, TOKENS)), 2), 0)
    return acc


@triton.jit
def _gemm(
    x_ptr,
    input_inverse_ptr,
    weight_ptr,
    input_reciprocal,
    rows,
    k,
    x_stride,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
    FOLD: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    PROMOTE_EVERY: tl.constexpr,
    PREFETCH: tl.constexpr,
    NATIVE: tl.constexpr,
    PDL: tl.constexpr,
):
    """Return the program's [CHANNELS, TOKENS] accumulators, with their channels and tokens.

    Every PROMOTE_EVERY K steps, the tensor cores' accumulators are added to fp32 ones and cleared.
    """
    first_token, first_channel = _corner(rows, WIDTH, CHANNELS, TOKENS)
    if PDL and PREFETCH:
        if first_token == 0:
            prefetch_span(weight_ptr, first_channel * K, CHANNELS * K, WIDTH * K)
    weights = operand(weight_ptr, K, first_channel, WIDTH, CHANNELS, FOLD, BLOCK_K)
    xs = operand(x_ptr, x_stride, first_token, rows, TOKENS, FOLD, BLOCK_K)
    acc = tl.zeros((CHANNELS * FOLD, TOKENS * FOLD), tl.float32)
    running = tl.zeros_like(acc)
    gdc_wait(PDL)
    for start in tl.range(0, K, FOLD * BLOCK_K, num_stages=STAGES):
        x = load_k_step(xs, start, K, FOLD * BLOCK_K)
        if input_inverse_ptr is not None:
            inverse = tl.load(input_inverse_ptr + start + xs[1], xs[1] < k - start, 0.0)
            x = requantized(x, inverse, input_reciprocal, NATIVE)
        weight = load_k_step(weights, start, K, FOLD * BLOCK_K)
        running = tl.dot(weight, x.T, running)
        if PROMOTE_EVERY > 0:
            if start // (FOLD * BLOCK_K) % PROMOTE_EVERY == PROMOTE_EVERY - 1:
                acc, running = acc + running, tl.zeros_like(acc)
    acc = acc + running if PROMOTE_EVERY > 0 else running
    acc = unfolded(acc, FOLD)
    channel, token = first_channel + tl.arange(0, CHANNELS), first_token + tl.arange(0, TOKENS)
    return acc, channel[:, None], token[None, :]


@triton.jit(do_not_specialize=["rows"])
def fp8_up_streamed(
    x_ptr,
    input_inverse_ptr,
    weight_ptr,
    bias_ptr,
    inverse_ptr,
    hidden_ptr,
    alpha,
    input_reciprocal,
    reciprocal,
    rows,
    k,
    x_stride,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
    FOLD: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    PROMOTE_EVERY: tl.constexpr,
    PREFETCH: tl.constexpr,
    NATIVE: tl.constexpr,
    PDL: tl.constexpr,
):
    """Given x's inverse scale, it quantises x as it reads it. `k` is K as a run-time value."""
    acc, channel, token = _gemm(
        x_ptr,
        input_inverse_ptr,
        weight_ptr,
        input_reciprocal,
        rows,
        k,
        x_stride,
        K,
        WIDTH,
        CHANNELS,
        TOKENS,
        FOLD,
        BLOCK_K,
        STAGES,
        PROMOTE_EVERY,
        PREFETCH,
        NATIVE,
        PDL,
    )
    exists = channel < WIDTH
    bias, inverse = tl.load(bias_ptr + channel, exists), tl.load(inverse_ptr + channel, exists)
    hidden = hidden_values(acc, alpha, bias, inverse, reciprocal, NATIVE)
    tl.store(hidden_ptr + token * WIDTH + channel, hidden, exists & (token < rows))


@triton.jit(do_not_specialize=["rows"])
def fp8_down_streamed(
    hidden_ptr,
    weight_ptr,
    bias_ptr,
    gate_ptr,
    residual_ptr,
    out_ptr,
    alpha,
    rows,
    k,
    gate_stride,
    residual_stride,
    out_stride,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
    FOLD: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    PROMOTE_EVERY: tl.constexpr,
    PREFETCH: tl.constexpr,
    NATIVE: tl.constexpr,
    PDL: tl.constexpr,
):
    acc, channel, token = _gemm(
        hidden_ptr,
        None,
        weight_ptr,
        None,
        rows,
        k,
        K,
        K,
        WIDTH,
        CHANNELS,
        TOKENS,
        FOLD,
        BLOCK_K,
        STAGES,
        PROMOTE_EVERY,
        PREFETCH,
        NATIVE,
        PDL,
    )
    mask = (channel < WIDTH) & (token < rows)
    bias = tl.load(bias_ptr + channel, channel < WIDTH)
    residual = tl.load(residual_ptr + token * residual_stride + channel, mask)
    gate = 1.0 if gate_ptr is None else tl.load(gate_ptr + token * gate_stride + channel, mask)
    out = output_values(acc, alpha, bias, gate, residual)
    tl.store(out_ptr + token * out_stride + channel, out, mask)


@triton.jit(do_not_specialize=["rows"])
def fp8_input(
    x_ptr,
    inverse_ptr,
    quantized_ptr,
    reciprocal,
    rows,
    x_stride,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    NATIVE: tl.constexpr,
    PDL: tl.constexpr,
):
    """Quantise x once, where many programs of the up projection would each do so again."""
    # In runs of 16, so that the compiler sees that each run is contiguous.
    run = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    token = run // (WIDTH // 16)
    channel = run % (WIDTH // 16) * 16 + tl.arange(0, 16)[None, :]
    gdc_wait(PDL)
    x = tl.load(x_ptr + token * x_stride + channel, token < rows)
    quantized = requantized(x, tl.load(inverse_ptr + channel), reciprocal, NATIVE)
    tl.store(quantized_ptr + token * WIDTH + channel, quantized, token < rows)
