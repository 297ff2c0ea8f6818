"""Persistent kernels of the FP8 feed-forward block on sm_90, for hundreds of tokens and more.

A CTA stays on its SM and works through tiles of 128 channels. One producer thread loads the
`tma_pipeline`, and two consumer warp groups each compute 64 channels. A consumer promotes its
accumulators into fp32 `totals`, and runs their epilogue between the next tile's first K steps. The
two CTAs of a cluster take the same tokens and neighbouring channels, and multicast x.

These kernels do not let the next one start early. Its CTAs would go to whichever SM ends first,
away from the neighbours whose loads of the same weights the hardware merges.

These are no faster: prefetching weights into L2, starting each tile at another K, and a rolled
epilogue. Larger clusters fit badly on an H100: 39 of three CTAs, or 30 of four, which gain 3% on
one size.
"""

from ...runtime.gluon import gl, jit
from ...runtime.hopper.gemm_pipeline import WARPGROUP_ROWS, advance
from ...runtime.hopper.tma_pipeline import (
    BOX_BYTES,
    acquire,
    cluster_sync,
    drain,
    has_turn,
    load_box,
    mma,
    new_accumulators,
    new_pipeline,
    prefetch_descriptors,
    thread_index,
    wait_for_consumers,
)
from ...runtime.pdl import gdc_wait
from ...runtime.rows import grouped_order
from .epilogue import epilogue, load_early, load_more, part_count


@jit
def _grid(rows, WIDTH: gl.constexpr, TILE: gl.constexpr):
    """Return the tiles along the tokens and the channels. Those of a cluster count as one."""
    return gl.cdiv(rows, TILE.tokens), gl.cdiv(WIDTH, TILE.channels * TILE.cluster)


@jit
def _own_tiles(rows, WIDTH: gl.constexpr, TILE: gl.constexpr):
    """Return the start, end and step of this CTA's tiles."""
    down, across = _grid(rows, WIDTH, TILE)
    return gl.program_id(0) // TILE.cluster, down * across, gl.num_programs(0) // TILE.cluster


@jit
def _corners(tile, rows, WIDTH: gl.constexpr, TILE: gl.constexpr):
    """Return the first token and channel that a tile loads, and the first that it stores.

    TMA is slow to fill rows past the end, so the last tiles move back.
    """
    down, across = _grid(rows, WIDTH, TILE)
    row, column = grouped_order(tile, down, across, TILE.group_m)
    token = row * TILE.tokens
    channel = (TILE.cluster * column + gl.program_id(0) % TILE.cluster) * TILE.channels
    top = gl.maximum(gl.minimum(token, rows - TILE.tokens), 0)
    left = gl.maximum(gl.minimum(channel, WIDTH - TILE.channels), 0)
    return top, left, token, channel


@jit
def _produce(
    pipeline,
    rows,
    KERNEL: gl.constexpr,
    WIDTH: gl.constexpr,
    STEPS: gl.constexpr,
    TILE: gl.constexpr,
    PDL: gl.constexpr,
):
    start, count, stride = _own_tiles(rows, WIDTH, TILE)
    cluster_sync(TILE)
    if thread_index() % 128 == 0:
        prefetch_descriptors(KERNEL, 2)
        gdc_wait(PDL, LAUNCH_DEPENDENTS=False)
        position = gl.to_tensor(0), gl.to_tensor(0)
        for tile in range(start, count, stride):
            corners = _corners(tile, rows, WIDTH, TILE)
            for step in range(STEPS):
                address, full = acquire(pipeline, position, TILE)
                k = step * TILE.block_k
                load_box(KERNEL, 1, corners[1], k, address, full)
                if has_turn(step, TILE):
                    x = address + 2 * BOX_BYTES
                    load_box(KERNEL, 0, corners[0], k, x, full, TILE.cluster)
                position = advance(position[0], position[1], TILE.stages)
        wait_for_consumers(pipeline, position, TILE)


@jit
def _added(totals, acc):
    """Promote `acc` into `totals`. As PTX, since LLVM would delay it until `acc` is reused."""
    ADD: gl.constexpr = "add.f32 $0, $1, $2;"
    result = ()
    for i in gl.static_range(len(acc)):
        pair = totals[i], acc[i]
        result += (gl.inline_asm_elementwise(ADD, "=f,f,f", pair, gl.float32, False, 1),)
    return result


@jit
def _consume(
    pipeline,
    rows,
    operands,
    numbers,
    out,
    WIDTH: gl.constexpr,
    STEPS: gl.constexpr,
    TILE: gl.constexpr,
    PDL: gl.constexpr,
    WARPGROUP: gl.constexpr,
):
    PARTS: gl.constexpr = part_count(TILE)
    FIRST: gl.constexpr = TILE.promote_every if TILE.promote_every < STEPS else STEPS
    start, count, stride = _own_tiles(rows, WIDTH, TILE)
    cluster_sync(TILE)
    gdc_wait(PDL, LAUNCH_DEPENDENTS=False)
    position = gl.to_tensor(0), gl.to_tensor(0)
    zeros = new_accumulators(TILE.tokens, 8, 8)
    acc, position = mma(zeros, pipeline, position, 0, FIRST, TILE, WARPGROUP)
    acc = drain(acc, pipeline, position, gl.to_tensor(FIRST), TILE)
    for tile in range(start, count, stride):
        top, left, token, channel = _corners(tile, rows, WIDTH, TILE)
        place = (
            top,
            left + WARPGROUP * WARPGROUP_ROWS,
            token,
            channel,
            gl.minimum(top + TILE.tokens, rows),
        )
        loaded = load_early(operands, place, WIDTH, TILE)
        totals = _added(zeros, acc)
        for first in range(FIRST, STEPS, TILE.promote_every):
            length = gl.minimum(STEPS - first, TILE.promote_every)
            acc, position = mma(acc, pipeline, position, 0, length, TILE, WARPGROUP)
            acc = drain(acc, pipeline, position, length, TILE)
            totals = _added(totals, acc)
        steps, step = gl.where(tile + stride < count, FIRST, 0), 0
        for part in gl.static_range(PARTS):
            loaded = load_more(loaded, operands, place, part, WIDTH, TILE)
            # The groups take turns, so that one of them is always multiplying.
            end = gl.cdiv((2 * part + 1 + WARPGROUP) * steps, 2 * PARTS + 1)
            acc, position = mma(acc, pipeline, position, step, end, TILE, WARPGROUP)
            step = end
            epilogue(totals, loaded, numbers, out, place, part, WIDTH, TILE)
        acc, position = mma(acc, pipeline, position, step, steps, TILE, WARPGROUP)
        acc = drain(acc, pipeline, position, steps, TILE)


@jit
def _run(KERNEL: gl.constexpr, rows, operands, numbers, out, K, WIDTH, TILE, PDL):
    """The `pipeline` reaches the descriptors by the name of the KERNEL."""
    STEPS: gl.constexpr = (K + TILE.block_k - 1) // TILE.block_k
    pipeline = new_pipeline(TILE)
    # The producer is the default partition. As a worker it would have to hold, in its 24 registers,
    # the values that LLVM finds common to the two consumers.
    gl.warp_specialize(
        [
            (_produce, (pipeline, rows, KERNEL, WIDTH, STEPS, TILE, PDL)),
            (_consume, (pipeline, rows, operands, numbers, out, WIDTH, STEPS, TILE, PDL, 0)),
            (_consume, (pipeline, rows, operands, numbers, out, WIDTH, STEPS, TILE, PDL, 1)),
        ],
        [4, 4],
        [240, 240],
    )


@jit(do_not_specialize=["rows"])
def fp8_up_persistent(
    x_desc,
    weight_desc,
    bias_ptr,
    inverse_ptr,
    hidden_ptr,
    alpha,
    reciprocal,
    rows,
    K: gl.constexpr,
    WIDTH: gl.constexpr,
    TILE: gl.constexpr,
    PDL: gl.constexpr,
):
    operands, numbers, out = (bias_ptr, inverse_ptr), (alpha, reciprocal), (hidden_ptr, WIDTH)
    _run("fp8_up_persistent", rows, operands, numbers, out, K, WIDTH, TILE, PDL)


@jit(do_not_specialize=["rows"])
def fp8_down_persistent(
    hidden_desc,
    weight_desc,
    bias_ptr,
    gate_ptr,
    residual_ptr,
    out_ptr,
    alpha,
    rows,
    gate_stride: gl.constexpr,
    residual_stride: gl.constexpr,
    out_stride: gl.constexpr,
    K: gl.constexpr,
    WIDTH: gl.constexpr,
    TILE: gl.constexpr,
    PDL: gl.constexpr,
):
    if gate_ptr is None:
        operands = bias_ptr, residual_ptr, residual_stride
    else:
        operands = bias_ptr, residual_ptr, residual_stride, gate_ptr, gate_stride
    out = out_ptr, out_stride
    _run("fp8_down_persistent", rows, operands, (alpha,), out, K, WIDTH, TILE, PDL)
