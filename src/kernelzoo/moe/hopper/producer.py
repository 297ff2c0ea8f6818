"""The producer warp group, which is the tile scheduler and loads the pipeline's stages.

The pipeline is as in `runtime.hopper.gemm_pipeline`. Weights come by TMA, and rows of x by
`cp.async`, since TMA cannot gather. A tile's weights are two halves: gate and up rows, or else
two ranges of rows. `spares` has a buffer for each stage, for a last tile's spare rows.

The `scheduler` is a slot of shared memory that holds one tile's work, and three barriers: for when
the work is published, when both consumers have read it, and when the first has started on it.
"""

from ...runtime.gluon import (
    async_copy,
    barrier,
    gl,
    jit,
    mbarrier,
    start_copy,
    start_load,
)
from ...runtime.hopper.gemm_pipeline import WARPGROUP_ROWS, advance
from ...runtime.hopper.layouts import row_layout
from ...runtime.pdl import prefetch_lines
from ..formulas import DOWN_TILE_COUNTER, TILE_COUNT, UP_TILE_COUNTER, load_cg, locate

BLOCK_BYTES = gl.constexpr(128)
"""Of K in a step."""
ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_WORK_LAYOUT = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


@jit
def _publish(scheduler, work, phase):
    work_slot, published, consumed, _ = scheduler
    field = gl.arange(0, 4, _WORK_LAYOUT)
    values = gl.where(field == 0, work[0], work[1])
    values = gl.where(field < 2, values, gl.where(field == 2, work[2], work[3]))
    mbarrier.wait(consumed.index(0), phase)
    work_slot.store(values)
    barrier()
    mbarrier.arrive(published.index(0))


@jit
def next_work(scheduler, phase):
    work_slot, published, consumed, _ = scheduler
    mbarrier.wait(published.index(0), phase)
    field, values = gl.arange(0, 4, _WORK_LAYOUT), work_slot.load(_WORK_LAYOUT)
    work = ()
    for i in gl.static_range(4):
        work += (gl.sum(gl.where(field == i, values, 0), 0),)
    barrier()
    mbarrier.arrive(consumed.index(0))
    return work


@jit
def find_work(table_ptr, tile_id, tiles, GEMM: gl.constexpr, TILE: gl.constexpr):
    """Return the expert, first row, number of rows and first row of weights of a piece of work."""
    COLUMNS: gl.constexpr = TILE.weight_rows // (2 if GEMM.stacked else 1)
    ACROSS: gl.constexpr = (GEMM.weight_count + TILE.weight_rows - 1) // TILE.weight_rows
    expert, first, count, across = locate(table_ptr, tile_id, tiles, ACROSS, TILE)
    return expert, first, count, across * COLUMNS


@jit
def second_half(left, GEMM: gl.constexpr, TILE: gl.constexpr):
    return left + (GEMM.width if GEMM.stacked else TILE.weight_rows // 2)


@jit
def load_weights(weights, pipeline, work, step, stage, wanted, GEMM, TILE):
    desc, halves, _ = weights
    expert, _, _, left = work
    rows = left, second_half(left, GEMM, TILE)
    done = pipeline[2].index(stage)
    mbarrier.expect(done, 2 * desc.block_type.nbytes, pred=wanted)
    for half in gl.static_range(2):
        if GEMM.transposed:
            corner = [expert * GEMM.k + step * desc.block_shape[0], rows[half]]
        else:
            corner = [expert * GEMM.weight_count + rows[half], step * desc.block_shape[1]]
        start_load(desc, corner, done, halves.index(2 * stage + half), pred=wanted)


@jit
def _prefetch(weight_ptr, work, GEMM, TILE):
    """Ask L2 for a line of each of the tile's rows of weights."""
    expert, _, _, left = work
    weight_ptr += expert.to(gl.int64) * GEMM.expert_stride
    starts = left, second_half(left, GEMM, TILE)
    for half in gl.static_range(2):
        row = starts[half] + gl.arange(0, TILE.weight_rows // 2, ONE_EACH)
        row = gl.minimum(row, GEMM.weight_count - 1).to(gl.int64)
        prefetch_lines(weight_ptr + row * GEMM.row_stride)


@jit
def x_rows(tokens_ptr, first, count, ROWS: gl.constexpr, LAYOUT: gl.constexpr):
    """Return where in x these rows are, and which exist."""
    index = gl.arange(0, ROWS, LAYOUT)
    if tokens_ptr is None:
        row = first.to(gl.int64) + index
    else:
        row = gl.load(tokens_ptr + first + index, index < count, 0).to(gl.int64)
    return row, index < count


@jit
def _load_x(buffer, x_ptr, rows, step, GEMM: gl.constexpr, LAYOUT: gl.constexpr):
    row, exists = rows
    BLOCK_K: gl.constexpr = buffer.shape[1]
    k, mask = gl.arange(0, BLOCK_K, gl.SliceLayout(0, LAYOUT))[None, :], exists[:, None]
    if GEMM.k % BLOCK_K != 0:
        mask = mask & (k < GEMM.k - step * BLOCK_K)
    start_copy(buffer, x_ptr + row[:, None] * GEMM.x_stride + k + step * BLOCK_K, mask)


@jit
def produce(arguments, AHEAD, GEMM, TILE):
    """The first AHEAD steps' weights are on their way already."""
    weights, pipeline, spares, scheduler, x_ptr, tokens_ptr, table_ptr = arguments
    x_buffers, _, full, empty = pipeline
    BLOCK_K: gl.constexpr = x_buffers.shape[2]
    LAYOUT: gl.constexpr = row_layout(BLOCK_K, x_buffers.dtype.primitive_bitwidth)
    ROWS: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    counter = table_ptr + (UP_TILE_COUNTER if GEMM.activation != "" else DOWN_TILE_COUNTER)
    tiles = load_cg(table_ptr + TILE_COUNT)
    work = find_work(table_ptr, gl.program_id(0), tiles, GEMM, TILE)
    # A new barrier counts as past phase 1, so the first round does not wait.
    stage, phase, scheduler_phase, ahead = 0, 1, 1, AHEAD * 1
    while work[2] > 0:
        xs = ()
        for group in gl.static_range(2):
            skip = group * WARPGROUP_ROWS
            xs += (x_rows(tokens_ptr, work[1] + skip, work[2] - skip, WARPGROUP_ROWS, ROWS),)
        if TILE.spare > 0:
            more = x_rows(tokens_ptr, work[1] + TILE.rows, work[2] - TILE.rows, TILE.spare, ROWS)
        _publish(scheduler, work, scheduler_phase)
        for step in range((GEMM.k + BLOCK_K - 1) // BLOCK_K):
            mbarrier.wait(empty.index(stage), phase)
            load_weights(weights, pipeline, work, step, stage, step >= ahead, GEMM, TILE)
            if TILE.paired:
                if step % 2 == 0 and (step + 1) * BLOCK_K < GEMM.k:
                    _prefetch(weights[2] + (step + 1) * BLOCK_K, work, GEMM, TILE)
            for group in gl.static_range(2):
                _load_x(x_buffers.index(2 * stage + group), x_ptr, xs[group], step, GEMM, LAYOUT)
            if TILE.spare > 0:
                if work[2] > TILE.rows:
                    _load_x(spares.index(stage), x_ptr, more, step, GEMM, LAYOUT)
            async_copy.mbarrier_arrive(full.index(stage), increment_count=False)
            stage, phase = advance(stage, phase, TILE.stages)
        tile_id = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
        work = find_work(table_ptr, tile_id, tiles, GEMM, TILE)
        scheduler_phase, ahead = scheduler_phase ^ 1, 0
    _publish(scheduler, work, scheduler_phase)
    async_copy.commit_group()
    async_copy.wait_group(0)
