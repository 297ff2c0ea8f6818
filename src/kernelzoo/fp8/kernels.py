"""Plain Triton kernels of the FP8 feed-forward block, for any size and every GPU with FP8.

Weights are dense, and are the products' left operand: on Hopper that one must have 64 rows, or
Triton falls back to fp16. `resident` says how a FOLD fills them from fewer CHANNELS.
"""

import triton
import triton.language as tl

from ..runtime.overlap import await_inputs, prefetch_span
from ..runtime.rows import load_step
from .formulas import hidden_values, output_values, requantized

_BAND = tl.constexpr(16)


@triton.jit
def _corner(rows, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TOKENS: tl.constexpr):
    """Programs run down bands of tokens, so that those in flight share their operands in L2."""
    ACROSS: tl.constexpr = (WIDTH + CHANNELS - 1) // CHANNELS
    first = tl.program_id(0) // (_BAND * ACROSS) * _BAND
    height = tl.minimum(tl.cdiv(rows, TOKENS) - first, _BAND)
    within = tl.program_id(0) - first * ACROSS
    return (first + within % height).to(tl.int64) * TOKENS, (within // height).to(
        tl.int64
    ) * CHANNELS


@triton.jit
def _operand(ptr, stride, first, end, COUNT: tl.constexpr, FOLD: tl.constexpr, STEP: tl.constexpr):
    """Return the pointers, depths and row mask of an operand's first step."""
    index = tl.arange(0, COUNT * FOLD)[:, None]
    row = first + index % COUNT
    depth = tl.arange(0, STEP)[None, :]
    if FOLD > 1:
        depth += index // COUNT * STEP
    return ptr + row * stride + depth, depth, row < end


@triton.jit
def _product(
    x_ptr,
    input_inverse_ptr,
    weight_ptr,
    input_reciprocal,
    rows,
    depth,
    x_stride,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
    FOLD: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    RUN: tl.constexpr,
    PREFETCH: tl.constexpr,
    NATIVE: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Return the program's [CHANNELS, TOKENS] sums, with their channels and tokens.

    The tensor cores' running sum is moved into an fp32 one after each RUN of steps.
    """
    first_token, first_channel = _corner(rows, WIDTH, CHANNELS, TOKENS)
    if OVERLAP and PREFETCH:
        if first_token == 0:
            prefetch_span(weight_ptr, first_channel * DEPTH, CHANNELS * DEPTH, WIDTH * DEPTH)
    weights = _operand(weight_ptr, DEPTH, first_channel, WIDTH, CHANNELS, FOLD, STEP)
    xs = _operand(x_ptr, x_stride, first_token, rows, TOKENS, FOLD, STEP)
    sums = tl.zeros((CHANNELS * FOLD, TOKENS * FOLD), tl.float32)
    running = tl.zeros_like(sums)
    await_inputs(OVERLAP)
    for start in tl.range(0, DEPTH, FOLD * STEP, num_stages=STAGES):
        x = load_step(xs, start, DEPTH, FOLD * STEP)
        if input_inverse_ptr is not None:
            inverse = tl.load(input_inverse_ptr + start + xs[1], xs[1] < depth - start, 0.0)
            x = requantized(x, inverse, input_reciprocal, NATIVE)
        weight = load_step(weights, start, DEPTH, FOLD * STEP)
        running = tl.dot(weight, x.T, running)
        if RUN > 0:
            if start // (FOLD * STEP) % RUN == RUN - 1:
                sums, running = sums + running, tl.zeros_like(sums)
    sums = sums + running if RUN > 0 else running
    if FOLD > 1:
        row, column = tl.arange(0, CHANNELS * FOLD), tl.arange(0, TOKENS * FOLD)
        matching = tl.where(row[:, None] // CHANNELS == column[None, :] // TOKENS, sums, 0.0)
        sums = tl.sum(tl.sum(matching.reshape((FOLD, CHANNELS, FOLD, TOKENS)), 2), 0)
    channel, token = first_channel + tl.arange(0, CHANNELS), first_token + tl.arange(0, TOKENS)
    return sums, channel[:, None], token[None, :]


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
    depth,
    x_stride,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
    FOLD: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    RUN: tl.constexpr,
    PREFETCH: tl.constexpr,
    NATIVE: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Given an inverse scale for x, it quantises x as it reads it. `depth` is DEPTH again."""
    sums, channel, token = _product(
        x_ptr,
        input_inverse_ptr,
        weight_ptr,
        input_reciprocal,
        rows,
        depth,
        x_stride,
        DEPTH,
        WIDTH,
        CHANNELS,
        TOKENS,
        FOLD,
        STEP,
        STAGES,
        RUN,
        PREFETCH,
        NATIVE,
        OVERLAP,
    )
    exists = channel < WIDTH
    bias, inverse = tl.load(bias_ptr + channel, exists), tl.load(inverse_ptr + channel, exists)
    hidden = hidden_values(sums, alpha, bias, inverse, reciprocal, NATIVE)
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
    depth,
    gate_stride,
    residual_stride,
    out_stride,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
    FOLD: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    RUN: tl.constexpr,
    PREFETCH: tl.constexpr,
    NATIVE: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    sums, channel, token = _product(
        hidden_ptr,
        None,
        weight_ptr,
        None,
        rows,
        depth,
        DEPTH,
        DEPTH,
        WIDTH,
        CHANNELS,
        TOKENS,
        FOLD,
        STEP,
        STAGES,
        RUN,
        PREFETCH,
        NATIVE,
        OVERLAP,
    )
    mask = (channel < WIDTH) & (token < rows)
    bias = tl.load(bias_ptr + channel, channel < WIDTH)
    residual = tl.load(residual_ptr + token * residual_stride + channel, mask)
    gate = 1.0 if gate_ptr is None else tl.load(gate_ptr + token * gate_stride + channel, mask)
    out = output_values(sums, alpha, bias, gate, residual)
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
    OVERLAP: tl.constexpr,
):
    """Quantise x once, where many programs of the up projection would each do so again."""
    # In runs of 16, so that the compiler sees that each run is contiguous.
    run = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    token = run // (WIDTH // 16)
    channel = run % (WIDTH // 16) * 16 + tl.arange(0, 16)[None, :]
    await_inputs(OVERLAP)
    x = tl.load(x_ptr + token * x_stride + channel, token < rows)
    quantized = requantized(x, tl.load(inverse_ptr + channel), reciprocal, NATIVE)
    tl.store(quantized_ptr + token * WIDTH + channel, quantized, token < rows)
