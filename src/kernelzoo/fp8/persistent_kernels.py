"""Gluon kernels of the FP8 feed-forward block on sm_90, for hundreds of tokens and more.

A program stays on its multiprocessor and works through tiles of 128 channels. One thread fills
the `ring`, and two warp groups each multiply 64 channels. A group adds each run's sums to its
totals, and finishes those between the steps of the next tile's first run.

The two programs of a cluster take the same tokens and neighbouring channels.

The next kernel starts only when this one ends. Its programs would otherwise go wherever one of
these has ended, away from the neighbours with which the hardware merges their loads.
"""

from ..runtime.gluon import gl, jit
from ..runtime.overlap import await_inputs
from ..runtime.pipeline import GROUP_ROWS, band_order
from .epilogue import finish, load_early, load_more, part_count
from .ring import (
    added,
    await_cluster,
    end_run,
    fill,
    is_first_thread,
    multiply,
    new_ring,
    new_sums,
    outlast_readers,
    prefetch_descriptors,
)


@jit
def _grid(rows, WIDTH: gl.constexpr, TILE: gl.constexpr):
    """Return the tiles along the tokens and the channels. Those of a cluster count as one."""
    return gl.cdiv(rows, TILE.tokens), gl.cdiv(WIDTH, TILE.channels * TILE.cluster)


@jit
def _own_tiles(rows, WIDTH: gl.constexpr, TILE: gl.constexpr):
    """Return the start, end and step of this program's tiles."""
    down, across = _grid(rows, WIDTH, TILE)
    return gl.program_id(0) // TILE.cluster, down * across, gl.num_programs(0) // TILE.cluster


@jit
def _corners(tile, rows, WIDTH: gl.constexpr, TILE: gl.constexpr):
    """Return the first token and channel that a tile loads, and the first that it stores.

    TMA is slow to fill rows past the end, so the last tiles move back.
    """
    down, across = _grid(rows, WIDTH, TILE)
    row, column = band_order(tile, down, across, TILE.band)
    token = row * TILE.tokens
    channel = (TILE.cluster * column + gl.program_id(0) % TILE.cluster) * TILE.channels
    top = gl.maximum(gl.minimum(token, rows - TILE.tokens), 0)
    left = gl.maximum(gl.minimum(channel, WIDTH - TILE.channels), 0)
    return top, left, token, channel


@jit
def _feed(
    ring,
    rows,
    KERNEL: gl.constexpr,
    WIDTH: gl.constexpr,
    STEPS: gl.constexpr,
    TILE: gl.constexpr,
    OVERLAP: gl.constexpr,
):
    start, count, stride = _own_tiles(rows, WIDTH, TILE)
    await_cluster(TILE)
    if is_first_thread():
        prefetch_descriptors(KERNEL)
        await_inputs(OVERLAP, START_NEXT=False)
        position = gl.to_tensor(0), gl.to_tensor(0)
        for tile in range(start, count, stride):
            corners = _corners(tile, rows, WIDTH, TILE)
            for step in range(STEPS):
                position = fill(ring, position, corners[0], corners[1], step, KERNEL, TILE)
        outlast_readers(ring, position, TILE)


@jit
def _work(
    ring,
    rows,
    operands,
    numbers,
    out,
    WIDTH: gl.constexpr,
    STEPS: gl.constexpr,
    TILE: gl.constexpr,
    OVERLAP: gl.constexpr,
    GROUP: gl.constexpr,
):
    PARTS: gl.constexpr = part_count(TILE)
    FIRST: gl.constexpr = TILE.run if TILE.run < STEPS else STEPS
    start, count, stride = _own_tiles(rows, WIDTH, TILE)
    await_cluster(TILE)
    await_inputs(OVERLAP, START_NEXT=False)
    position = gl.to_tensor(0), gl.to_tensor(0)
    sums, position = multiply(new_sums(TILE), ring, position, 0, FIRST, TILE, GROUP)
    sums = end_run(sums, ring, position, gl.to_tensor(FIRST), TILE)
    for tile in range(start, count, stride):
        top, left, token, channel = _corners(tile, rows, WIDTH, TILE)
        place = top, left + GROUP * GROUP_ROWS, token, channel, gl.minimum(top + TILE.tokens, rows)
        loaded = load_early(operands, place, WIDTH, TILE)
        totals = added(new_sums(TILE), sums)
        for first in range(FIRST, STEPS, TILE.run):
            length = gl.minimum(STEPS - first, TILE.run)
            sums, position = multiply(sums, ring, position, 0, length, TILE, GROUP)
            sums = end_run(sums, ring, position, length, TILE)
            totals = added(totals, sums)
        steps, step = gl.where(tile + stride < count, FIRST, 0), 0
        for part in gl.static_range(PARTS):
            loaded = load_more(loaded, operands, place, part, WIDTH, TILE)
            # The groups take turns, so that one of them is always multiplying.
            end = gl.cdiv((2 * part + 1 + GROUP) * steps, 2 * PARTS + 1)
            sums, position = multiply(sums, ring, position, step, end, TILE, GROUP)
            step = end
            finish(totals, loaded, numbers, out, place, part, WIDTH, TILE)
        sums, position = multiply(sums, ring, position, step, steps, TILE, GROUP)
        sums = end_run(sums, ring, position, steps, TILE)


@jit
def _run(KERNEL: gl.constexpr, rows, operands, numbers, out, DEPTH, WIDTH, TILE, OVERLAP):
    """The `ring` reaches the descriptors by the name of the KERNEL."""
    STEPS: gl.constexpr = (DEPTH + TILE.step - 1) // TILE.step
    ring = new_ring(TILE)
    # The feed goes first. As a worker it would have to hold, in its 24 registers, the values that
    # LLVM finds common to the two groups.
    gl.warp_specialize(
        [
            (_feed, (ring, rows, KERNEL, WIDTH, STEPS, TILE, OVERLAP)),
            (_work, (ring, rows, operands, numbers, out, WIDTH, STEPS, TILE, OVERLAP, 0)),
            (_work, (ring, rows, operands, numbers, out, WIDTH, STEPS, TILE, OVERLAP, 1)),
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
    DEPTH: gl.constexpr,
    WIDTH: gl.constexpr,
    TILE: gl.constexpr,
    OVERLAP: gl.constexpr,
):
    operands, numbers, out = (bias_ptr, inverse_ptr), (alpha, reciprocal), (hidden_ptr, WIDTH)
    _run("fp8_up_persistent", rows, operands, numbers, out, DEPTH, WIDTH, TILE, OVERLAP)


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
    DEPTH: gl.constexpr,
    WIDTH: gl.constexpr,
    TILE: gl.constexpr,
    OVERLAP: gl.constexpr,
):
    if gate_ptr is None:
        operands = bias_ptr, residual_ptr, residual_stride
    else:
        operands = bias_ptr, residual_ptr, residual_stride, gate_ptr, gate_stride
    out = out_ptr, out_stride
    _run("fp8_down_persistent", rows, operands, (alpha,), out, DEPTH, WIDTH, TILE, OVERLAP)
