"""Gluon device functions for an FP8 product on sm_90 whose operands fit in shared memory.

A program asks for all of its operands at once, in STEPS pieces, and multiplies each as it lands.

Weights are dense, and are the operand that must have 64 rows. To get by with fewer CHANNELS, a
program FOLDs the depth: it stacks that many stretches of each channel, and of each token, and keeps
the blocks of the product whose stretches match. The programs of a CLUSTER split one tile's depth.
"""

from ..runtime.gluon import async_copy, barrier, constexpr_function, gl, hopper, jit, start_copy


@jit
def tile_spans(rows, tokens, WIDTH: gl.constexpr, CHANNELS: gl.constexpr, CLUSTER: gl.constexpr):
    """Return the program's tokens and channels, each as the first and the one after the last."""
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
def new_buffers(ROWS: gl.constexpr, STEP: gl.constexpr, STEPS: gl.constexpr):
    """Separate allocations, or Gluon puts a barrier between the copies into them."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 8, 2)
    buffers = ()
    for _ in gl.static_range(STEPS):
        buffers += (gl.allocate_shared_memory(gl.float8e4nv, [ROWS, STEP], LAYOUT),)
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
def multiply(weights, tokens, RUN: gl.constexpr):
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
def spread(channels, tokens, fold, warps):
    """Share [fold, channels, tokens] out evenly, with each thread's channels side by side."""
    vector = max(1, min(8, channels * tokens // (32 * warps)))
    lanes = min(channels // vector, 32)
    down = min(channels // vector // lanes, warps)
    return gl.BlockedLayout(
        [fold, vector, 1], [1, lanes, 32 // lanes], [1, down, warps // down], [1, 2, 0]
    )


@jit
def unfolded(product, FOLD: gl.constexpr, SPREAD: gl.constexpr):
    """Return the [channels, tokens] sums of a folded product, shared out as SPREAD has them."""
    CHANNELS: gl.constexpr = product.shape[0] // FOLD
    TOKENS: gl.constexpr = product.shape[1] // FOLD
    row = gl.arange(0, product.shape[0], gl.SliceLayout(1, product.type.layout))[:, None]
    column = gl.arange(0, product.shape[1], gl.SliceLayout(0, product.type.layout))[None, :]
    matching = gl.where(row // CHANNELS == column // TOKENS, product, 0.0)
    stretches = gl.sum(matching.reshape((FOLD, CHANNELS, FOLD, TOKENS)), 2)
    barrier()  # The conversion reuses buffers that other warps' products may still be reading.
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
