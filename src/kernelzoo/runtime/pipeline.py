"""Gluon device functions for a persistent matrix product on sm_90, whose epilogue is overlapped.

A program stays on its multiprocessor and works through tiles of 128 rows. One warp
fills a ring of shared-memory stages by TMA. Two warp groups each multiply 64 rows.

A group rounds a finished tile to 16 bits, which halves its registers, and starts the next at once.
It works off the finished tile in parts, between the next one's steps, while the other group has
the tensor cores.

A `ring` is (x buffers, weight buffers, filled barriers, emptied barriers), and a `grid` is
(row tiles, column tiles, row tiles in a band, columns in a tile, the last row to start a group at).
"""

from .gluon import barrier, gl, hopper, jit, mbarrier, start_load, tma
from .group_layouts import of_sums
from .pairs import packed, widened

GROUP_ROWS = gl.constexpr(64)
STEP = gl.constexpr(64)
"""The depth of a stage in 16-bit values: one swizzled line of 128 bytes."""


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
def new_ring(x_desc, weight_buffers):
    STAGES: gl.constexpr = weight_buffers.shape[0]
    x_buffers = new_buffers(x_desc, 2 * STAGES)
    return x_buffers, weight_buffers, new_barriers(STAGES, 1), new_barriers(STAGES, 2)


@jit
def new_grid(
    rows, WIDTH: gl.constexpr, COLUMNS: gl.constexpr, BAND: gl.constexpr, REPEAT: gl.constexpr
):
    """TMA is slow to fill rows past the end. With REPEAT, groups move back to end on the last row.

    Some rows are then written twice, so that takes at least 64, and no output that is also read.
    """
    last = rows - GROUP_ROWS if REPEAT else rows
    return gl.cdiv(rows, 2 * GROUP_ROWS), gl.cdiv(WIDTH, COLUMNS), BAND, COLUMNS, last


@jit
def tile_count(grid):
    return grid[0] * grid[1]


@jit
def band_order(tile, row_tiles, column_tiles, band):
    """Tiles run down bands of rows, so that those in flight share their operands in L2."""
    first = tile // (band * column_tiles) * band
    height = gl.minimum(row_tiles - first, band)
    within = tile - first * column_tiles
    return first + within % height, within // height


@jit
def corner(tile, grid, GROUP: gl.constexpr):
    row_tiles, column_tiles, band, columns, last = grid
    row, column = band_order(tile, row_tiles, column_tiles, band)
    return gl.minimum((2 * row + GROUP) * GROUP_ROWS, last), column * columns


@jit
def advance(stage, phase, STAGES: gl.constexpr):
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@jit
def feed(
    x_desc, weight_descs, weight_buffers, ring, grid, LINEAR: gl.constexpr, STEPS: gl.constexpr
):
    """LINEAR weights are [columns, depth], as `nn.Linear` has them; others are [depth, columns]."""
    x_buffers, _, filled, emptied = ring
    WEIGHTS: gl.constexpr = len(weight_descs)
    BYTES: gl.constexpr = 2 * x_desc.block_type.nbytes + WEIGHTS * weight_descs[0].block_type.nbytes
    stage, phase = 0, 1  # A new barrier counts as past phase 1, so the first round does not wait.
    for tile in range(gl.program_id(0), tile_count(grid), gl.num_programs(0)):
        row, column = corner(tile, grid, 0)
        rows = row, corner(tile, grid, 1)[0]
        for depth in range(0, STEPS * x_desc.block_shape[1], x_desc.block_shape[1]):
            mbarrier.wait(emptied.index(stage), phase)
            done = filled.index(stage)
            mbarrier.expect(done, BYTES)
            for i in gl.static_range(WEIGHTS):
                buffer = weight_buffers.index(WEIGHTS * stage + i)
                start_load(
                    weight_descs[i], [column, depth] if LINEAR else [depth, column], done, buffer
                )
            for group in gl.static_range(2):
                buffer = x_buffers.index(2 * stage + group)
                start_load(x_desc, [rows[group], depth], done, buffer)
            stage, phase = advance(stage, phase, filled.shape[0])


@jit
def release(ring, next_stage, wanted):
    """Hand back the stage before `next_stage`. One thread does so, once all four warps are done."""
    emptied = ring[3]
    barrier()
    stage = gl.where(next_stage == 0, emptied.shape[0], next_stage) - 1
    mbarrier.arrive(emptied.index(stage), pred=wanted)


@jit
def multiply(
    sums, stage, phase, ring, first, end, LINEAR: gl.constexpr, GROUP: gl.constexpr, released=0
):
    """Issue steps `first` to `end` of a tile, and leave the last one running.

    The caller has handed back the stages of the steps before `released`.
    """
    x_buffers, weight_buffers, filled, _ = ring
    for step in range(first, end):
        mbarrier.wait(filled.index(stage), phase)
        x, weight = x_buffers.index(2 * stage + GROUP), weight_buffers.index(stage)
        if LINEAR:
            weight = weight.permute((1, 0))
        running = hopper.warpgroup_mma(x, weight, sums, use_acc=step > 0, is_async=True)
        sums = hopper.warpgroup_mma_wait(1, [running])
        release(ring, stage, step > released)
        stage, phase = advance(stage, phase, filled.shape[0])
    return sums, stage, phase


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
    LAYOUT: gl.constexpr = of_sums(values.shape[1], 16)
    return gl.convert_layout(values, LAYOUT, assert_trivial=True)


@jit
def _work(
    ring,
    grid,
    outputs,
    finish: gl.constexpr,
    OPTION: gl.constexpr,
    WEIGHTS: gl.constexpr,
    PARTS: gl.constexpr,
    PIECES: gl.constexpr,
    LINEAR: gl.constexpr,
    STEPS: gl.constexpr,
    GROUP: gl.constexpr,
):
    """Multiply one GROUP's rows of each tile, and call `finish` PIECES times for each of PARTS.

    `finish(parts, outputs, tile, grid, part, PIECE, OPTION, GROUP)` finds the product with weight i
    in `parts[i * PARTS]`. The parts move up through the same registers, so that one copy of
    `finish` serves them all. A long one measures far slower when it is unrolled.
    """
    COLUMNS: gl.constexpr = ring[1].shape[1 if LINEAR else 2]
    LAYOUT: gl.constexpr = of_sums(COLUMNS, 16)
    TURNS: gl.constexpr = 2 * PARTS * PIECES + 1
    sums = gl.zeros((GROUP_ROWS, COLUMNS), gl.float32, LAYOUT)
    stage, phase = 0, 0
    sums, stage, phase = multiply(sums, stage, phase, ring, 0, STEPS, LINEAR, GROUP)
    # Were this wait at the top of the loop, ptxas would serialise all the products.
    sums = hopper.warpgroup_mma_wait(0, [sums])
    for tile in range(gl.program_id(0), tile_count(grid), gl.num_programs(0)):
        release(ring, stage, True)
        parts = split_columns(packed(sums, ring[0].dtype), WEIGHTS * PARTS)
        steps = gl.where(tile + gl.num_programs(0) < tile_count(grid), STEPS, 0)
        step = 0
        for part in range(PARTS):
            for piece in gl.static_range(PIECES):
                # The groups take turns, so that one of them is always multiplying.
                end = gl.cdiv((2 * (part * PIECES + piece) + 1 + GROUP) * steps, TURNS)
                sums, stage, phase = multiply(sums, stage, phase, ring, step, end, LINEAR, GROUP)
                step = end
                finish(parts, outputs, tile, grid, part, piece, OPTION, GROUP)
            parts = parts[1:] + parts[-1:]
        sums, stage, phase = multiply(sums, stage, phase, ring, step, steps, LINEAR, GROUP)
        sums = hopper.warpgroup_mma_wait(0, [sums])
    tma.store_wait(0)


@jit
def run_tiles(
    x_desc,
    weight_descs,
    weight_buffers,
    ring,
    grid,
    outputs,
    finish: gl.constexpr,
    OPTION: gl.constexpr,
    PARTS: gl.constexpr,
    PIECES: gl.constexpr,
    LINEAR: gl.constexpr,
    DEPTH: gl.constexpr,
):
    """Fork a program of four warps into the two groups and the warp that feeds them."""
    STEPS: gl.constexpr = (DEPTH + STEP - 1) // STEP
    WEIGHTS: gl.constexpr = len(weight_descs)
    gl.warp_specialize(
        [
            (
                _work,
                (ring, grid, outputs, finish, OPTION, WEIGHTS, PARTS, PIECES, LINEAR, STEPS, 0),
            ),
            (
                _work,
                (ring, grid, outputs, finish, OPTION, WEIGHTS, PARTS, PIECES, LINEAR, STEPS, 1),
            ),
            (feed, (x_desc, weight_descs, weight_buffers, ring, grid, LINEAR, STEPS)),
        ],
        [4, 1],
        [240, 24],
    )
