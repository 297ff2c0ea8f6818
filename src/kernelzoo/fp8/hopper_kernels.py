"""Gluon kernels of the FP8 feed-forward block on sm_90, for sizes where latency is all that counts.

`resident` has their product, and explains its FOLD, CLUSTER and STEPS.
"""

from ..runtime.exchange import await_inboxes, open_inbox, own_share_of_sum
from ..runtime.gluon import gl, jit, keep_allocated, spare_memory
from ..runtime.overlap import await_inputs, keep_order, prefetch_rows, prefetch_span
from ..runtime.pairs import widened
from .formulas import hidden_values, output_values, requantized
from .resident import (
    multiply,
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
def _load_pairs(pieces, inverse_ptr, depth):
    """Return x and its inverse scale for each step. `formulas` says why `depth` is no constant."""
    loaded = ()
    for step in gl.static_range(len(pieces)):
        pointers, mask, column = pieces[step]
        loaded += ((gl.load(pointers, mask, 0), gl.load(inverse_ptr + column, column < depth, 0)),)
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
    depth,
    x_stride,
    DEPTH: gl.constexpr,
    WIDTH: gl.constexpr,
    CHANNELS: gl.constexpr,
    TOKENS: gl.constexpr,
    FOLD: gl.constexpr,
    STEP: gl.constexpr,
    STEPS: gl.constexpr,
    RUN: gl.constexpr,
    AHEAD: gl.constexpr,
    SPARE_KIB: gl.constexpr,
    OVERLAP: gl.constexpr,
):
    """A program takes any number of `tokens`, in a tile of TOKENS.

    Given an inverse scale for x, it quantises x while the first AHEAD steps' weights are coming.
    """
    token_span, channel_span = tile_spans(rows, tokens, WIDTH, CHANNELS, 1)
    first_token, first_channel = token_span[0], channel_span[0]
    if first_token == 0:
        prefetch_span(weight_ptr, first_channel * DEPTH, CHANNELS * DEPTH, WIDTH * DEPTH)
        prefetch_span(bias_ptr, first_channel, CHANNELS, WIDTH)
        prefetch_span(inverse_ptr, first_channel, CHANNELS, WIDTH)
    if first_channel == 0:
        count = token_span[1] - first_token
        prefetch_rows(x_ptr + first_token.to(gl.int64) * x_stride, x_stride, count, DEPTH)
        if input_inverse_ptr is not None:
            prefetch_rows(input_inverse_ptr, 0, 1, DEPTH)
    weights = operand_pieces(weight_ptr, DEPTH, channel_span, CHANNELS, FOLD, 1, DEPTH, STEP, STEPS)
    if input_inverse_ptr is None:
        xs = operand_pieces(x_ptr, x_stride, token_span, TOKENS, FOLD, 1, DEPTH, STEP, STEPS)
    else:  # In pairs, since taking those apart on arrival would hold up the weights' copies.
        pairs_ptr = _in_pairs(x_ptr)
        xs = operand_pieces(
            pairs_ptr, x_stride // 2, token_span, TOKENS, FOLD, 1, DEPTH // 2, STEP // 2, STEPS
        )
    if SPARE_KIB > 0:
        spare = spare_memory(SPARE_KIB)
    weight_buffers = new_buffers(CHANNELS * FOLD, STEP, STEPS)
    x_buffers = new_buffers(TOKENS * FOLD, STEP, STEPS)
    SPREAD: gl.constexpr = spread(CHANNELS, TOKENS, FOLD, gl.num_warps())
    token, channel, exists, mask = result_indices(
        token_span, channel_span, CHANNELS, TOKENS, gl.SliceLayout(0, SPREAD)
    )

    keep_order()
    await_inputs(OVERLAP)
    if input_inverse_ptr is None:
        start_copies(((x_buffers, xs), (weight_buffers, weights)), 0, STEPS)
    else:
        loaded = _load_pairs(xs, _in_pairs(input_inverse_ptr), depth // 2)
        keep_order()
        start_copies(((weight_buffers, weights),), 0, AHEAD)
        keep_order()
        _store_quantized(x_buffers, loaded, input_reciprocal, x_ptr.dtype.element_ty)
        start_copies(((weight_buffers, weights),), AHEAD, STEPS)
    bias, inverse = gl.load(bias_ptr + channel, exists), gl.load(inverse_ptr + channel, exists)
    sums = unfolded(multiply(weight_buffers, x_buffers, RUN), FOLD, SPREAD)
    hidden = hidden_values(sums, alpha, bias, inverse, reciprocal, True)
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
    DEPTH: gl.constexpr,
    WIDTH: gl.constexpr,
    CHANNELS: gl.constexpr,
    TOKENS: gl.constexpr,
    FOLD: gl.constexpr,
    CLUSTER: gl.constexpr,
    STEP: gl.constexpr,
    STEPS: gl.constexpr,
    RUN: gl.constexpr,
    OVERLAP: gl.constexpr,
):
    """Must directly follow an up projection, since it reads all but the hidden values early.

    That is safe because the up projection lets it start only once all earlier kernels are complete.
    The early reads bypass L1, which is not known to be fresh before the wait.
    """
    if CLUSTER > 1:
        inbox = open_inbox(CHANNELS, TOKENS)
    token_span, channel_span = tile_spans(rows, tokens, WIDTH, CHANNELS, CLUSTER)
    weights = operand_pieces(
        weight_ptr, DEPTH, channel_span, CHANNELS, FOLD, CLUSTER, DEPTH, STEP, STEPS
    )
    hiddens = operand_pieces(
        hidden_ptr, DEPTH, token_span, TOKENS, FOLD, CLUSTER, DEPTH, STEP, STEPS
    )
    weight_buffers = new_buffers(CHANNELS * FOLD, STEP, STEPS)
    hidden_buffers = new_buffers(TOKENS * FOLD, STEP, STEPS)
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

    await_inputs(OVERLAP)
    start_copies(((hidden_buffers, hiddens),), 0, STEPS)
    if CLUSTER > 1:
        await_inboxes()
    product = multiply(weight_buffers, hidden_buffers, RUN)
    if CLUSTER == 1:
        sums = unfolded(product, FOLD, SPREAD)
    else:
        sums = own_share_of_sum(product, inbox, CLUSTER, LAYOUT)
    out = output_values(sums, alpha, bias, gate, residual)
    gl.store(out_ptr + token * out_stride + channel, out, mask)
