"""Gluon kernels of the FP8 feed-forward block on sm_90, for sizes where latency is all that counts.

`resident_gemm` has their GEMM, and explains its FOLD, CLUSTER and STEPS.
"""

from ...runtime.gluon import gl, jit, keep_allocated, spare_memory
from ...runtime.hopper.pairs import widened
from ...runtime.hopper.split_k import open_receive_buffer, reduce_scatter, wait_for_receive_buffers
from ...runtime.pdl import gdc_wait, prefetch_rows, prefetch_span, scheduling_barrier
from ..formulas import hidden_values, output_values, requantized
from .resident_gemm import (
    mma,
    new_buffers,
    operand_pieces,
    result_indices,
    spread,
    start_copies,
    tile_spans,
    unfolded,
)


@jit
def _in_pairs(ptr):
    return ptr.to(gl.pointer_type(gl.int32), bitcast=True)


@jit
def _load_pairs(pieces, inverse_ptr, k):
    """Return x and its inverse scale for each step. `requantized` says why `k` is no constant."""
    loaded = ()
    for step in gl.static_range(len(pieces)):
        pointers, mask, column = pieces[step]
        loaded += ((gl.load(pointers, mask, 0), gl.load(inverse_ptr + column, column < k, 0)),)
    return loaded


@jit
def _store_quantized(buffers, loaded, reciprocal, DTYPE: gl.constexpr):
    for step in gl.static_range(len(buffers)):
        x, inverse = widened(loaded[step][0], DTYPE), widened(loaded[step][1], DTYPE)
        buffers[step].store(requantized(x, inverse, reciprocal, True))


@jit(do_not_specialize=["rows", "tokens"])
def fp8_up_resident(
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
    tokens,
    k,
    x_stride,
    K: gl.constexpr,
    WIDTH: gl.constexpr,
    CHANNELS: gl.constexpr,
    TOKENS: gl.constexpr,
    FOLD: gl.constexpr,
    BLOCK_K: gl.constexpr,
    STEPS: gl.constexpr,
    PROMOTE_EVERY: gl.constexpr,
    AHEAD: gl.constexpr,
    SPARE_KIB: gl.constexpr,
    PDL: gl.constexpr,
):
    """A CTA takes any number of `tokens`, in a tile of TOKENS.

    Given an inverse scale for x, it quantises x while the first AHEAD steps' weights are coming.
    """
    token_span, channel_span = tile_spans(rows, tokens, WIDTH, CHANNELS, 1)
    first_token, first_channel = token_span[0], channel_span[0]
    if first_token == 0:
        prefetch_span(weight_ptr, first_channel * K, CHANNELS * K, WIDTH * K)
        prefetch_span(bias_ptr, first_channel, CHANNELS, WIDTH)
        prefetch_span(inverse_ptr, first_channel, CHANNELS, WIDTH)
    if first_channel == 0:
        count = token_span[1] - first_token
        prefetch_rows(x_ptr + first_token.to(gl.int64) * x_stride, x_stride, count, K)
        if input_inverse_ptr is not None:
            prefetch_rows(input_inverse_ptr, 0, 1, K)
    weights = operand_pieces(weight_ptr, K, channel_span, CHANNELS, FOLD, 1, K, BLOCK_K, STEPS)
    if input_inverse_ptr is None:
        xs = operand_pieces(x_ptr, x_stride, token_span, TOKENS, FOLD, 1, K, BLOCK_K, STEPS)
    else:  # In pairs, since taking those apart on arrival would hold up the weights' copies.
        pairs_ptr = _in_pairs(x_ptr)
        xs = operand_pieces(
            pairs_ptr, x_stride // 2, token_span, TOKENS, FOLD, 1, K // 2, BLOCK_K // 2, STEPS
        )
    if SPARE_KIB > 0:
        spare = spare_memory(SPARE_KIB)
    weight_buffers = new_buffers(CHANNELS * FOLD, BLOCK_K, STEPS)
    x_buffers = new_buffers(TOKENS * FOLD, BLOCK_K, STEPS)
    SPREAD: gl.constexpr = spread(CHANNELS, TOKENS, FOLD, gl.num_warps())
    token, channel, exists, mask = result_indices(
        token_span, channel_span, CHANNELS, TOKENS, gl.SliceLayout(0, SPREAD)
    )

    scheduling_barrier()
    gdc_wait(PDL)
    if input_inverse_ptr is None:
        start_copies(((x_buffers, xs), (weight_buffers, weights)), 0, STEPS)
    else:
        loaded = _load_pairs(xs, _in_pairs(input_inverse_ptr), k // 2)
        scheduling_barrier()
        start_copies(((weight_buffers, weights),), 0, AHEAD)
        scheduling_barrier()
        _store_quantized(x_buffers, loaded, input_reciprocal, x_ptr.dtype.element_ty)
        start_copies(((weight_buffers, weights),), AHEAD, STEPS)
    bias, inverse = gl.load(bias_ptr + channel, exists), gl.load(inverse_ptr + channel, exists)
    acc = unfolded(mma(weight_buffers, x_buffers, PROMOTE_EVERY), FOLD, SPREAD)
    hidden = hidden_values(acc, alpha, bias, inverse, reciprocal, True)
    gl.store(hidden_ptr + token * WIDTH + channel, hidden, mask)
    if SPARE_KIB > 0:
        keep_allocated(spare)


@jit(do_not_specialize=["rows", "tokens"])
def fp8_down_resident(
    hidden_ptr,
    weight_ptr,
    bias_ptr,
    gate_ptr,
    residual_ptr,
    out_ptr,
    alpha,
    rows,
    tokens,
    gate_stride,
    residual_stride,
    out_stride,
    K: gl.constexpr,
    WIDTH: gl.constexpr,
    CHANNELS: gl.constexpr,
    TOKENS: gl.constexpr,
    FOLD: gl.constexpr,
    CLUSTER: gl.constexpr,
    BLOCK_K: gl.constexpr,
    STEPS: gl.constexpr,
    PROMOTE_EVERY: gl.constexpr,
    PDL: gl.constexpr,
):
    """Must directly follow an up projection, since it reads all but the hidden values early.

    That is safe because the up projection lets it start only once all earlier kernels are complete.
    The early reads bypass L1, which is not known to be fresh before the wait.
    """
    if CLUSTER > 1:
        receive_buffer = open_receive_buffer(CHANNELS, TOKENS)
    token_span, channel_span = tile_spans(rows, tokens, WIDTH, CHANNELS, CLUSTER)
    weights = operand_pieces(
        weight_ptr, K, channel_span, CHANNELS, FOLD, CLUSTER, K, BLOCK_K, STEPS
    )
    hiddens = operand_pieces(hidden_ptr, K, token_span, TOKENS, FOLD, CLUSTER, K, BLOCK_K, STEPS)
    weight_buffers = new_buffers(CHANNELS * FOLD, BLOCK_K, STEPS)
    hidden_buffers = new_buffers(TOKENS * FOLD, BLOCK_K, STEPS)
    start_copies(((weight_buffers, weights),), 0, STEPS)
    SHARE: gl.constexpr = CHANNELS // CLUSTER
    SPREAD: gl.constexpr = spread(CHANNELS, TOKENS, FOLD, gl.num_warps())
    if CLUSTER == 1:
        LAYOUT: gl.constexpr = gl.SliceLayout(0, SPREAD)
    else:
        WARPS: gl.constexpr = [SHARE // 16, gl.num_warps() * 16 // SHARE]
        LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([2, 0], WARPS, [16, 8])
    share = (channel_span[0] + gl.program_id(0) % CLUSTER * SHARE, channel_span[1])
    token, channel, exists, mask = result_indices(token_span, share, SHARE, TOKENS, LAYOUT)
    bias = gl.load(bias_ptr + channel, exists, cache_modifier=".cg")
    residual = gl.load(residual_ptr + token * residual_stride + channel, mask, cache_modifier=".cg")
    if gate_ptr is None:
        gate = gl.to_tensor(1.0)
    else:
        gate = gl.load(gate_ptr + token * gate_stride + channel, mask, cache_modifier=".cg")

    gdc_wait(PDL)
    start_copies(((hidden_buffers, hiddens),), 0, STEPS)
    if CLUSTER > 1:
        wait_for_receive_buffers()
    partial_acc = mma(weight_buffers, hidden_buffers, PROMOTE_EVERY)
    if CLUSTER == 1:
        acc = unfolded(partial_acc, FOLD, SPREAD)
    else:
        acc = reduce_scatter(partial_acc, receive_buffer, CLUSTER, LAYOUT)
    out = output_values(acc, alpha, bias, gate, residual)
    gl.store(out_ptr + token * out_stride + channel, out, mask)
