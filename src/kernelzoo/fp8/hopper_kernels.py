"""Gluon kernels of the FP8 feed-forward block on sm_90, for sizes where latency is all that counts.

A program asks for all of its operands at once, in STEPS pieces, and multiplies each as it lands.

Weights are dense, and are the operand that must have 64 rows. To get by with fewer CHANNELS, a
program FOLDs the depth: it stacks that many stretches of each channel, and of each token, and keeps
the blocks of the product whose stretches match. The programs of a CLUSTER split one tile's depth.
"""

from ..runtime.exchange import await_inboxes, open_inbox, own_share_of_sum
from ..runtime.gluon import (
    async_copy,
    barrier,
    constexpr_function,
    gl,
    hopper,
    jit,
    keep_allocated,
    spare_memory,
    start_copy,
)
from ..runtime.overlap import await_inputs, keep_order, prefetch_rows, prefetch_span
from ..runtime.pairs import widened
from .formulas import hidden_values, output_values, requantized


@jit
def _tile(rows, tokens, WIDTH: gl.constexpr, CHANNELS: gl.constexpr, CLUSTER: gl.constexpr):
    """Return the program's tokens and channels, each as the first and the one after the last."""
    ACROSS: gl.constexpr = (WIDTH + CHANNELS - 1) // CHANNELS
    tile = gl.program_id(0) // CLUSTER
    token, channel = tile // ACROSS * tokens, tile % ACROSS * CHANNELS
    return (token, gl.minimum(token + tokens, rows)), (channel, gl.to_tensor(WIDTH))


@jit
def _pieces(
    ptr,
    stride,
    span,
    COUNT: gl.constexpr,
    FOLD: gl.constexpr,
    CLUSTER: gl.constexpr,
    DEPTH: gl.constexpr,
    STEP: gl.constexpr,
    STEPS: gl.constexpr,
):
    """Return the pointers, mask and depths of each step, for COUNT rows of a matrix."""
    SLICE: gl.constexpr = STEPS * FOLD * STEP
    VECTOR: gl.constexpr = 128 // ptr.dtype.element_ty.primitive_bitwidth
    LANES: gl.constexpr = STEP // VECTOR
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, VECTOR], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0]
    )
    index = gl.arange(0, COUNT * FOLD, gl.SliceLayout(1, LAYOUT))[:, None]
    row = span[0] + index % COUNT
    start = gl.program_id(0) % CLUSTER * SLICE
    depth = start + gl.arange(0, STEP, gl.SliceLayout(0, LAYOUT))[None, :]
    if FOLD > 1:
        depth += index // COUNT * STEP
    pointers = ptr + row.to(gl.int64) * stride + depth
    pieces = ()
    for step in gl.static_range(0, SLICE, FOLD * STEP):
        mask = row < span[1]
        if CLUSTER * SLICE > DEPTH:
            mask = mask & (depth + step < DEPTH)
        pieces += ((pointers + step, mask, depth + step),)
    return pieces


@jit
def _buffers(ROWS: gl.constexpr, STEP: gl.constexpr, STEPS: gl.constexpr):
    """Separate allocations, or Gluon puts a barrier between the copies into them."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 8, 2)
    buffers = ()
    for _ in gl.static_range(STEPS):
        buffers += (gl.allocate_shared_memory(gl.float8e4nv, [ROWS, STEP], LAYOUT),)
    return buffers


@jit
def _start_copies(operands, FIRST: gl.constexpr, END: gl.constexpr):
    """Commit a group of copies for each of these steps. An operand is (buffers, pieces)."""
    for step in gl.static_range(FIRST, END):
        for i in gl.static_range(len(operands)):
            buffers, pieces = operands[i]
            start_copy(buffers[step], pieces[step][0], pieces[step][1])
        async_copy.commit_group()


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


@jit
def _product(weights, tokens, RUN: gl.constexpr):
    """Multiply the buffers, whose copies are the last groups committed, one for each step.

    Hopper's FP8 products keep only about 14 bits of a running sum. So each RUN of steps gets a sum
    of its own, and those are added in fp32.
    """
    STEPS: gl.constexpr = len(weights)
    ROWS: gl.constexpr = weights[0].shape[0]
    COLUMNS: gl.constexpr = tokens[0].shape[0]
    ACROSS: gl.constexpr = 16 * gl.num_warps() // ROWS
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [ROWS // 16, ACROSS], [16, COLUMNS // ACROSS, 32]
    )
    runs = ()
    for step in gl.static_range(STEPS):
        _await_copies(STEPS - 1 - step)
        if step % RUN == 0:
            running = gl.zeros((ROWS, COLUMNS), gl.float32, LAYOUT)
        running = hopper.warpgroup_mma(
            weights[step],
            tokens[step].permute((1, 0)),
            running,
            use_acc=step % RUN > 0,
            is_async=True,
        )
        if step % RUN == RUN - 1 or step == STEPS - 1:
            runs += (running,)
    sums = hopper.warpgroup_mma_wait(0, runs)
    if len(runs) == 1:
        return sums
    else:
        total = sums[0]
        for run in gl.static_range(1, len(runs)):
            total += sums[run]
        return total


@jit
def _await_copies(PENDING: gl.constexpr):
    # Gluon's own wait has its barrier before the fence, and so would need a second one.
    WAIT: gl.constexpr = "cp.async.wait_group $1; fence.proxy.async.shared::cta;"
    gl.inline_asm_elementwise(WAIT, "=r,n", [gl.to_tensor(PENDING)], gl.int32, False, 1)
    barrier()


@constexpr_function
def _spread(channels, tokens, fold, warps):
    """Share [fold, channels, tokens] out evenly, with each thread's channels side by side."""
    vector = max(1, min(8, channels * tokens // (32 * warps)))
    lanes = min(channels // vector, 32)
    down = min(channels // vector // lanes, warps)
    return gl.BlockedLayout(
        [fold, vector, 1], [1, lanes, 32 // lanes], [1, down, warps // down], [1, 2, 0]
    )


@jit
def _unfolded(product, FOLD: gl.constexpr, SPREAD: gl.constexpr):
    CHANNELS: gl.constexpr = product.shape[0] // FOLD
    TOKENS: gl.constexpr = product.shape[1] // FOLD
    row = gl.arange(0, product.shape[0], gl.SliceLayout(1, product.type.layout))[:, None]
    column = gl.arange(0, product.shape[1], gl.SliceLayout(0, product.type.layout))[None, :]
    matching = gl.where(row // CHANNELS == column // TOKENS, product, 0.0)
    stretches = gl.sum(matching.reshape((FOLD, CHANNELS, FOLD, TOKENS)), 2)
    return gl.sum(gl.convert_layout(stretches, SPREAD), 0)


@jit
def _results(
    token_span, channel_span, CHANNELS: gl.constexpr, TOKENS: gl.constexpr, LAYOUT: gl.constexpr
):
    """Return the tokens and channels of a tile of results, and which of each exist."""
    channel = channel_span[0] + gl.arange(0, CHANNELS, gl.SliceLayout(1, LAYOUT))[:, None]
    token = token_span[0] + gl.arange(0, TOKENS, gl.SliceLayout(0, LAYOUT))[None, :]
    exists = channel < channel_span[1]
    return token.to(gl.int64), channel, exists, exists & (token < token_span[1])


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
    token_span, channel_span = _tile(rows, tokens, WIDTH, CHANNELS, 1)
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
    weights = _pieces(weight_ptr, DEPTH, channel_span, CHANNELS, FOLD, 1, DEPTH, STEP, STEPS)
    if input_inverse_ptr is None:
        xs = _pieces(x_ptr, x_stride, token_span, TOKENS, FOLD, 1, DEPTH, STEP, STEPS)
    else:  # In pairs, since taking those apart on arrival would hold up the weights' copies.
        pairs_ptr = _in_pairs(x_ptr)
        xs = _pieces(
            pairs_ptr, x_stride // 2, token_span, TOKENS, FOLD, 1, DEPTH // 2, STEP // 2, STEPS
        )
    if SPARE_KIB > 0:
        spare = spare_memory(SPARE_KIB)
    weight_buffers = _buffers(CHANNELS * FOLD, STEP, STEPS)
    x_buffers = _buffers(TOKENS * FOLD, STEP, STEPS)
    SPREAD: gl.constexpr = _spread(CHANNELS, TOKENS, FOLD, gl.num_warps())
    token, channel, exists, mask = _results(
        token_span, channel_span, CHANNELS, TOKENS, gl.SliceLayout(0, SPREAD)
    )

    keep_order()
    await_inputs(OVERLAP)
    if input_inverse_ptr is None:
        _start_copies(((x_buffers, xs), (weight_buffers, weights)), 0, STEPS)
    else:
        loaded = _load_pairs(xs, _in_pairs(input_inverse_ptr), depth // 2)
        keep_order()
        _start_copies(((weight_buffers, weights),), 0, AHEAD)
        keep_order()
        _store_quantized(x_buffers, loaded, input_reciprocal, x_ptr.dtype.element_ty)
        _start_copies(((weight_buffers, weights),), AHEAD, STEPS)
    bias, inverse = gl.load(bias_ptr + channel, exists), gl.load(inverse_ptr + channel, exists)
    sums = _unfolded(_product(weight_buffers, x_buffers, RUN), FOLD, SPREAD)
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
    token_span, channel_span = _tile(rows, tokens, WIDTH, CHANNELS, CLUSTER)
    weights = _pieces(weight_ptr, DEPTH, channel_span, CHANNELS, FOLD, CLUSTER, DEPTH, STEP, STEPS)
    hiddens = _pieces(hidden_ptr, DEPTH, token_span, TOKENS, FOLD, CLUSTER, DEPTH, STEP, STEPS)
    weight_buffers = _buffers(CHANNELS * FOLD, STEP, STEPS)
    hidden_buffers = _buffers(TOKENS * FOLD, STEP, STEPS)
    _start_copies(((weight_buffers, weights),), 0, STEPS)
    SHARE: gl.constexpr = CHANNELS // CLUSTER
    SPREAD: gl.constexpr = _spread(CHANNELS, TOKENS, FOLD, gl.num_warps())
    if CLUSTER == 1:
        LAYOUT: gl.constexpr = gl.SliceLayout(0, SPREAD)
    else:
        WARPS: gl.constexpr = [SHARE // 16, gl.num_warps() * 16 // SHARE]
        LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([2, 0], WARPS, [16, 8])
    share = (channel_span[0] + gl.program_id(0) % CLUSTER * SHARE, channel_span[1])
    token, channel, exists, mask = _results(token_span, share, SHARE, TOKENS, LAYOUT)
    bias = gl.load(bias_ptr + channel, exists, cache_modifier=".cg")
    residual = gl.load(residual_ptr + token * residual_stride + channel, mask, cache_modifier=".cg")
    if gate_ptr is None:
        gate = gl.to_tensor(1.0)
    else:
        gate = gl.load(gate_ptr + token * gate_stride + channel, mask, cache_modifier=".cg")

    await_inputs(OVERLAP)
    _start_copies(((hidden_buffers, hiddens),), 0, STEPS)
    if CLUSTER > 1:
        await_inboxes()
    product = _product(weight_buffers, hidden_buffers, RUN)
    if CLUSTER == 1:
        sums = _unfolded(product, FOLD, SPREAD)
    else:
        sums = own_share_of_sum(product, inbox, CLUSTER, LAYOUT)
    out = output_values(sums, alpha, bias, gate, residual)
    gl.store(out_ptr + token * out_stride + channel, out, mask)
