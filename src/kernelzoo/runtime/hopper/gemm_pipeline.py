"""Pieces of a warp-specialised GEMM for sm_90, in Gluon's own operations.

A producer loads operands into a pipeline of shared-memory stages, and two consumer warp groups each
compute 64 rows. A `pipeline` is (x buffers, weight buffers, full barriers, empty barriers).
"""

from ..gluon import barrier, gl, hopper, jit, mbarrier

WARPGROUP_ROWS = gl.constexpr(64)


@jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@jit
def new_buffers(desc, COUNT: gl.constexpr):
    SHAPE: gl.constexpr = desc.block_shape
    return gl.allocate_shared_memory(desc.dtype, [COUNT, SHAPE[0], SHAPE[1]], desc.layout)


@jit
def advance(stage, phase, STAGES: gl.constexpr):
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@jit
def release(pipeline, next_stage, wanted):
    """Mark the stage before `next_stage` empty. One thread does, once all four warps are done."""
    empty = pipeline[3]
    barrier()
    stage = gl.where(next_stage == 0, empty.shape[0], next_stage) - 1
    mbarrier.arrive(empty.index(stage), pred=wanted)


@jit
def k_first(weights, TRANSPOSED: gl.constexpr):
    """Weights are [columns, K] unless TRANSPOSED."""
    if TRANSPOSED:
        return weights
    else:
        return weights.permute((1, 0))


@jit
def mma(
    acc,
    stage,
    phase,
    pipeline,
    STEPS: gl.constexpr,
    WARPGROUP: gl.constexpr,
    TRANSPOSED: gl.constexpr = False,
):
    """Issue a tile's K steps, and leave the last one running."""
    x_buffers, weight_buffers, full, _ = pipeline
    for step in range(STEPS):
        mbarrier.wait(full.index(stage), phase)
        x = x_buffers.index(2 * stage + WARPGROUP)
        weight = k_first(weight_buffers.index(stage), TRANSPOSED)
        running = hopper.warpgroup_mma(x, weight, acc, use_acc=step > 0, is_async=True)
        acc = hopper.warpgroup_mma_wait(1, [running])
        release(pipeline, stage, step > 0)
        stage, phase = advance(stage, phase, full.shape[0])
    return acc, stage, phase


@jit
def split_columns(tile, PARTS: gl.constexpr):
    if PARTS == 1:
        return (tile,)
    else:
        halves = tile.reshape((tile.shape[0], 2, tile.shape[1] // 2))
        left, right = halves.permute((0, 2, 1)).split()
        return split_columns(left, PARTS // 2) + split_columns(right, PARTS // 2)
