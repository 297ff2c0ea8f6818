"""Device functions for an FP8 GEMM on sm_90 whose operands all fit in shared memory at once.

A CTA starts all of its loads together, in STEPS groups along K, and multiplies each as it arrives.
The weights are the operand that must have 64 rows; `fp8.kernels` explains how a FOLD gets by with
fewer CHANNELS. The CTAs of a CLUSTER share one tile by split-K.
"""

from ...runtime.gluon import async_copy, barrier, constexpr_function, gl, hopper, jit, start_copy


@jit
def tile_spans(rows, tokens, WIDTH: gl.constexpr, CHANNELS: gl.constexpr, CLUSTER: gl.constexpr):
    """Return the CTA's tokens and channels, each as the first and the one after the last."""
    ACROSS: gl.constexpr = (WIDTH + CHANNELS - 1) // CHANNELS
    tile = gl.program_id(0) // CLUSTER
    token, channel = tile // ACROSS * tokens, tile % ACROSS * CHANNELS
    return (token, gl.minimum(token + tokens, rows)), (channel, gl.to_tensor(WIDTH))


@jit
def operand_pieces(
    ptr,
    stride,
    span,
    COUNT: gl.constexpr,
    FOLD: gl.constexpr,
    CLUSTER: gl.constexpr,
    K: gl.constexpr,
    BLOCK_K: gl.constexpr,
    STEPS: gl.constexpr,
):
    """Return the pointers, mask and K indices of each K step, for COUNT rows of a matrix."""
    SLICE: gl.constexpr = STEPS * FOLD * BLOCK_K
    VECTOR: gl.constexpr = 128 // ptr.dtype.element_ty.primitive_bitwidth
    LANES: gl.constexpr = BLOCK_K // VECTOR
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, VECTOR], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0]
    )
    index = gl.arange(0, COUNT * FOLD, gl.SliceLayout(1, LAYOUT))[:, None]
    row = span[0] + index % COUNT
    start = gl.program_id(0) % CLUSTER * SLICE
    k = start + gl.arange(0, BLOCK_K, gl.SliceLayout(0, LAYOUT))[None, :]
    if FOLD > 1:
        k += index // COUNT * BLOCK_K
    pointers = ptr + row.to(gl.int64) * stride + k
    pieces = ()
    for step in gl.static_range(0, SLICE, FOLD * BLOCK_K):
        mask = row < span[1]
        if CLUSTER * SLICE > K:
            mask = mask & (k + step < K)
        pieces += ((pointers + step, mask, k + step),)
    return pieces


@jit
def new_buffers(ROWS: gl.constexpr, BLOCK_K: gl.constexpr, STEPS: gl.constexpr):
    """Separate allocations, or Gluon puts a barrier between the copies into them."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 8, 2)
    buffers = ()
    for _ in gl.static_range(STEPS):
        buffers += (gl.allocate_shared_memory(gl.float8e4nv, [ROWS, BLOCK_K], LAYOUT),)
    return buffers


@jit
def start_copies(operands, FIRST: gl.constexpr, END: gl.constexpr):
    """Commit a group of copies for each of these steps. An operand is (buffers, pieces)."""
    for step in gl.static_range(FIRST, END):
        for i in gl.static_range(len(operands)):
            buffers, pieces = operands[i]
            start_copy(buffers[step], pieces[step][0], pieces[step][1])
        async_copy.commit_group()


@jit
def mma(weights, tokens, PROMOTE_EVERY: gl.constexpr):
    """Multiply the buffers, whose copies are the last groups committed, one for each K step.

    Hopper's FP8 tensor cores keep only about 14 bits of an accumulator. So every PROMOTE_EVERY
    steps get an accumulator of their own, and those are added in fp32.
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
        _wait_for_copies(STEPS - 1 - step)
        if step % PROMOTE_EVERY == 0:
            running = gl.zeros((ROWS, COLUMNS), gl.float32, LAYOUT)
        running = hopper.warpgroup_mma(
            weights[step],
            tokens[step].permute((1, 0)),
            running,
            use_acc=step % PROMOTE_EVERY > 0,
            is_async=True,
        )
        if step % PROMOTE_EVERY == PROMOTE_EVERY - 1 or step == STEPS - 1:
            runs += (running,)
    acc = hopper.warpgroup_mma_wait(0, runs)
    if len(runs) == 1:
        return acc
    else:
        total = acc[0]
        for run in gl.static_range(1, len(runs)):
            total += acc[run]
        return total


@jit
def _wait_for_copies(PENDING: gl.constexpr):
    # Gluon's own wait has its barrier before the fence, and so would need a second one.
    WAIT: gl.constexpr = "cp.async.wait_group $1; fence.proxy.async.shared::cta;"
    gl.inline_asm_elementwise(WAIT, "=r,n", [gl.to_tensor(PENDING)], gl.int32, False, 1)
    barrier()


@constexpr_function
def spread(channels, tokens, fold, warps):
    """Share [fold, channels, tokens] out evenly, with each thread's channels side by side."""
    vector = max(1, min(8, channels * tokens // (32 * warps)))
    lanes = min(channels // vector, 32)
    down = min(channels // vector // lanes, warps)
    return gl.BlockedLayout(
        [fold, vector, 1], [1, lanes, 32 // lanes], [1, down, warps // down], [1, 2, 0]
    )


@jit
def unfolded(partial_acc, FOLD: gl.constexpr, SPREAD: gl.constexpr):
    """Return the [channels, tokens] result of a folded GEMM, in the layout SPREAD."""
    CHANNELS: gl.constexpr = partial_acc.shape[0] // FOLD
    TOKENS: gl.constexpr = partial_acc.shape[1] // FOLD
    row = gl.arange(0, partial_acc.shape[0], gl.SliceLayout(1, partial_acc.type.layout))[:, None]
    column = gl.arange(0, partial_acc.shape[1], gl.SliceLayout(0, partial_acc.type.layout))[None, :]
    matching = gl.where(row // CHANNELS == column // TOKENS, partial_acc, 0.0)
    stretches = gl.sum(matching.reshape((FOLD, CHANNELS, FOLD, TOKENS)), 2)
    barrier()  # The conversion reuses buffers that other warps' GEMMs may still be reading.
    return gl.sum(gl.convert_layout(stretches, SPREAD), 0)


@jit
def result_indices(
    token_span, channel_span, CHANNELS: gl.constexpr, TOKENS: gl.constexpr, LAYOUT: gl.constexpr
):
    """Return the tokens and channels of a tile of results, and which of each exist."""
    channel = channel_span[0] + gl.arange(0, CHANNELS, gl.SliceLayout(1, LAYOUT))[:, None]
    token = token_span[0] + gl.arange(0, TOKENS, gl.SliceLayout(0, LAYOUT))[None, :]
    exists = channel < channel_span[1]
    return token.to(gl.int64), channel, exists, exists & (token < token_span[1])
