"""A persistent, warp-specialised GEMM for sm_90, whose epilogue overlaps the next main loop.

A CTA stays on its SM and works through output tiles of 128 rows. One producer warp loads operands
by TMA into a pipeline of shared-memory stages. Two consumer warp groups each compute 64 rows.

A consumer rounds its finished accumulators to 16 bits, which halves their registers, and starts the
next tile at once. It runs the finished tile's epilogue in parts, between the K steps of the next,
while the other consumer has the tensor cores.

A `pipeline` is (x buffers, weight buffers, full barriers, empty barriers). A `grid` is (row tiles,
column tiles, GROUP_M, columns in a tile, the last row that a warp group may start at).
"""

from ..gluon import barrier, gl, hopper, jit, mbarrier, start_load, tma
from .layouts import accumulator_layout
from .pairs import packed, widened

WARPGROUP_ROWS = gl.constexpr(64)
BLOCK_K = gl.constexpr(64)
"""The K of one stage, in 16-bit values: one swizzled line of 128 bytes."""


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
def new_pipeline(x_desc, weight_buffers):
    STAGES: gl.constexpr = weight_buffers.shape[0]
    x_buffers = new_buffers(x_desc, 2 * STAGES)
    return x_buffers, weight_buffers, new_barriers(STAGES, 1), new_barriers(STAGES, 2)


@jit
def new_grid(
    rows, WIDTH: gl.constexpr, COLUMNS: gl.constexpr, GROUP_M: gl.constexpr, REPEAT: gl.constexpr
):
    """With REPEAT, a warp group that would pass the last row moves back to end on it.

    That is because TMA is slow to fill rows past the end. Some rows are then written twice, so
    REPEAT needs at least 64 rows, and no output that is also an input.
    """
    last = rows - WARPGROUP_ROWS if REPEAT else rows
    return gl.cdiv(rows, 2 * WARPGROUP_ROWS), gl.cdiv(WIDTH, COLUMNS), GROUP_M, COLUMNS, last


@jit
def tile_count(grid):
    return grid[0] * grid[1]


@jit
def grouped_order(tile, row_tiles, column_tiles, group_m):
    """Run down `group_m` row tiles, then across, so that CTAs in flight share operands in L2."""
    first = tile // (group_m * column_tiles) * group_m
    height = gl.minimum(row_tiles - first, group_m)
    within = tile - first * column_tiles
    return first + within % height, within // height


@jit
def corner(tile, grid, WARPGROUP: gl.constexpr):
    row_tiles, column_tiles, group_m, columns, last = grid
    row, column = grouped_order(tile, row_tiles, column_tiles, group_m)
    return gl.minimum((2 * row + WARPGROUP) * WARPGROUP_ROWS, last), column * columns


@jit
def advance(stage, phase, STAGES: gl.constexpr):
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@jit
def produce(
    x_desc, weight_descs, weight_buffers, pipeline, grid, LINEAR: gl.constexpr, STEPS: gl.constexpr
):
    """The producer's loop.

    LINEAR weights are [columns, K], as in `nn.Linear`; others [K, columns].
    """
    x_buffers, _, full, empty = pipeline
    WEIGHTS: gl.constexpr = len(weight_descs)
    BYTES: gl.constexpr = 2 * x_desc.block_type.nbytes + WEIGHTS * weight_descs[0].block_type.nbytes
    stage, phase = 0, 1  # A new barrier counts as past phase 1, so the first round does not wait.
    for tile in range(gl.program_id(0), tile_count(grid), gl.num_programs(0)):
        row, column = corner(tile, grid, 0)
        rows = row, corner(tile, grid, 1)[0]
        for k in range(0, STEPS * x_desc.block_shape[1], x_desc.block_shape[1]):
            mbarrier.wait(empty.index(stage), phase)
            done = full.index(stage)
            mbarrier.expect(done, BYTES)
            for i in gl.static_range(WEIGHTS):
                buffer = weight_buffers.index(WEIGHTS * stage + i)
                start_load(weight_descs[i], [column, k] if LINEAR else [k, column], done, buffer)
            for group in gl.static_range(2):
                buffer = x_buffers.index(2 * stage + group)
                start_load(x_desc, [rows[group], k], done, buffer)
            stage, phase = advance(stage, phase, full.shape[0])


@jit
def release(pipeline, next_stage, wanted):
    """Mark the stage before `next_stage` empty. One thread does, once all four warps are done."""
    empty = pipeline[3]
    barrier()
    stage = gl.where(next_stage == 0, empty.shape[0], next_stage) - 1
    mbarrier.arrive(empty.index(stage), pred=wanted)


@jit
def mma(
    acc,
    stage,
    phase,
    pipeline,
    first,
    end,
    LINEAR: gl.constexpr,
    WARPGROUP: gl.constexpr,
    released=0,
):
    """Issue K steps `first` to `end` of a tile, and leave the last one running.

    The caller has already released the stages of the steps before `released`.
    """
    x_buffers, weight_buffers, full, _ = pipeline
    for step in range(first, end):
        mbarrier.wait(full.index(stage), phase)
        x, weight = x_buffers.index(2 * stage + WARPGROUP), weight_buffers.index(stage)
        if LINEAR:
            weight = weight.permute((1, 0))
        running = hopper.warpgroup_mma(x, weight, acc, use_acc=step > 0, is_async=True)
        acc = hopper.warpgroup_mma_wait(1, [running])
        release(pipeline, stage, step > released)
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


@jit
def unpacked(part, DTYPE: gl.constexpr):
    """Return a part's rounded values in fp32."""
    values = widened(part, DTYPE)
    LAYOUT: gl.constexpr = accumulator_layout(values.shape[1], 16)
    return gl.convert_layout(values, LAYOUT, assert_trivial=True)


@jit
def _consume(
    pipeline,
    grid,
    outputs,
    epilogue: gl.constexpr,
    OPTION: gl.constexpr,
    WEIGHTS: gl.constexpr,
    PARTS: gl.constexpr,
    PIECES: gl.constexpr,
    LINEAR: gl.constexpr,
    STEPS: gl.constexpr,
    WARPGROUP: gl.constexpr,
):
    """A consumer's loop: compute its rows of each tile, and run their epilogue.

    The tile is cut into PARTS by columns, and `epilogue(parts, outputs, tile, grid, part, PIECE,
    OPTION, WARPGROUP)` is called PIECES times for each. It finds the GEMM with weight i in `parts[i
    * PARTS]`. The parts rotate through the same registers, so that one copy of `epilogue` serves
    them all: a long one measures far slower when it is unrolled.
    """
    COLUMNS: gl.constexpr = pipeline[1].shape[1 if LINEAR else 2]
    LAYOUT: gl.constexpr = accumulator_layout(COLUMNS, 16)
    TURNS: gl.constexpr = 2 * PARTS * PIECES + 1
    acc = gl.zeros((WARPGROUP_ROWS, COLUMNS), gl.float32, LAYOUT)
    stage, phase = 0, 0
    acc, stage, phase = mma(acc, stage, phase, pipeline, 0, STEPS, LINEAR, WARPGROUP)
    # Were this wait at the top of the loop, ptxas would serialise all the GEMMs.
    acc = hopper.warpgroup_mma_wait(0, [acc])
    for tile in range(gl.program_id(0), tile_count(grid), gl.num_programs(0)):
        release(pipeline, stage, True)
        parts = split_columns(packed(acc, pipeline[0].dtype), WEIGHTS * PARTS)
        steps = gl.where(tile + gl.num_programs(0) < tile_count(grid), STEPS, 0)
        step = 0
        for part in range(PARTS):
            for piece in gl.static_range(PIECES):
                # The groups take turns, so that one of them is always multiplying.
                end = gl.cdiv((2 * (part * PIECES + piece) + 1 + WARPGROUP) * steps, TURNS)
                acc, stage, phase = mma(acc, stage, phase, pipeline, step, end, LINEAR, WARPGROUP)
                step = end
                epilogue(parts, outputs, tile, grid, part, piece, OPTION, WARPGROUP)
            parts = parts[1:] + parts[-1:]
        acc, stage, phase = mma(acc, stage, phase, pipeline, step, steps, LINEAR, WARPGROUP)
        acc = hopper.warpgroup_mma_wait(0, [acc])
    tma.store_wait(0)


@jit
def run_tiles(
    x_desc,
    weight_descs,
    weight_buffers,
    pipeline,
    grid,
    outputs,
    epilogue: gl.constexpr,
    OPTION: gl.constexpr,
    PARTS: gl.constexpr,
    PIECES: gl.constexpr,
    LINEAR: gl.constexpr,
    K: gl.constexpr,
):
    """Split a CTA into the two consumer warp groups and the producer warp, and run them."""
    STEPS: gl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    WEIGHTS: gl.constexpr = len(weight_descs)
    gl.warp_specialize(
        [
            (
                _consume,
                (
                    pipeline,
                    grid,
                    outputs,
                    epilogue,
                    OPTION,
                    WEIGHTS,
                    PARTS,
                    PIECES,
                    LINEAR,
                    STEPS,
                    0,
                ),
            ),
            (
                _consume,
                (
                    pipeline,
                    grid,
                    outputs,
                    epilogue,
                    OPTION,
                    WEIGHTS,
                    PARTS,
                    PIECES,
                    LINEAR,
                    STEPS,
                    1,
                ),
            ),
            (produce, (x_desc, weight_descs, weight_buffers, pipeline, grid, LINEAR, STEPS)),
        ],
        [4, 1],
        [240, 24],
    )
