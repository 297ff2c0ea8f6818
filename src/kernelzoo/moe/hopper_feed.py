"""Gluon device functions for the four warps that find work and fill a ring of stages.

The ring is as in `runtime.pipeline`. Weights come by TMA, and rows of x by `cp.async`, since TMA
cannot gather. A tile's weights are two halves: gate and up rows, or two runs of the down rows.
`spares` has a buffer for each stage, for the rows that a tile takes beyond its two groups'.

The `mail` is a letter with one piece of work, and barriers for when it is posted, when both groups
have taken it, and when the first has started on it.
"""

from ..runtime.gluon import (
    async_copy,
    barrier,
    constexpr_function,
    gl,
    jit,
    mbarrier,
    start_copy,
    start_load,
)
from ..runtime.group_layouts import in_rows
from ..runtime.overlap import prefetch_lines
from ..runtime.pipeline import GROUP_ROWS, advance
from .formulas import DOWN_TICKETS, TILE_COUNT, UP_TICKETS, fresh, locate

ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_LETTER = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


@constexpr_function
def rows_of_weights(product):
    return product.width * (2 if product.activation else 1)


@jit
def _post(mail, work, phase):
    letter, posted, taken, _ = mail
    field = gl.arange(0, 4, _LETTER)
    values = gl.where(field == 0, work[0], work[1])
    values = gl.where(field < 2, values, gl.where(field == 2, work[2], work[3]))
    mbarrier.wait(taken.index(0), phase)
    letter.store(values)
    barrier()
    mbarrier.arrive(posted.index(0))


@jit
def take(mail, phase):
    letter, posted, taken, _ = mail
    mbarrier.wait(posted.index(0), phase)
    field, values = gl.arange(0, 4, _LETTER), letter.load(_LETTER)
    work = ()
    for i in gl.static_range(4):
        work += (gl.sum(gl.where(field == i, values, 0), 0),)
    barrier()
    mbarrier.arrive(taken.index(0))
    return work


@jit
def find(table_ptr, ticket, tiles, PRODUCT: gl.constexpr, TILE: gl.constexpr):
    """Return the expert, first row, number of rows and first column of a piece of work."""
    COLUMNS: gl.constexpr = TILE.weight_rows // (2 if PRODUCT.activation != "" else 1)
    ACROSS: gl.constexpr = (PRODUCT.width + COLUMNS - 1) // COLUMNS
    expert, first, count, across = locate(table_ptr, ticket, tiles, ACROSS, TILE)
    return expert, first, count, across * COLUMNS


@jit
def second_half(left, PRODUCT: gl.constexpr, TILE: gl.constexpr):
    return left + (PRODUCT.width if PRODUCT.activation != "" else TILE.weight_rows // 2)


@jit
def load_weights(weights, ring, work, step, stage, wanted, PRODUCT, TILE):
    desc, halves, _ = weights
    expert, _, _, left = work
    above = expert * rows_of_weights(PRODUCT)
    rows = left, second_half(left, PRODUCT, TILE)
    done = ring[2].index(stage)
    mbarrier.expect(done, 2 * desc.block_type.nbytes, pred=wanted)
    for half in gl.static_range(2):
        corner = [above + rows[half], step * desc.block_shape[1]]
        start_load(desc, corner, done, halves.index(2 * stage + half), pred=wanted)


@jit
def _prefetch(weight_ptr, work, PRODUCT, TILE):
    """Ask L2 for a line of each of the tile's rows of weights."""
    expert, _, _, left = work
    weight_ptr += expert.to(gl.int64) * PRODUCT.expert_stride
    starts = left, second_half(left, PRODUCT, TILE)
    for half in gl.static_range(2):
        row = starts[half] + gl.arange(0, TILE.weight_rows // 2, ONE_EACH)
        row = gl.minimum(row, rows_of_weights(PRODUCT) - 1).to(gl.int64)
        prefetch_lines(weight_ptr + row * PRODUCT.row_stride)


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
def _load_x(buffer, x_ptr, rows, step, PRODUCT: gl.constexpr, LAYOUT: gl.constexpr):
    row, exists = rows
    STEP: gl.constexpr = buffer.shape[1]
    depth, mask = gl.arange(0, STEP, gl.SliceLayout(0, LAYOUT))[None, :], exists[:, None]
    if PRODUCT.depth % STEP != 0:
        mask = mask & (depth < PRODUCT.depth - step * STEP)
    start_copy(buffer, x_ptr + row[:, None] * PRODUCT.x_stride + depth + step * STEP, mask)


@jit
def feed(weights, ring, spares, mail, x_ptr, tokens_ptr, table_ptr, AHEAD, PRODUCT, TILE):
    """The first AHEAD steps' weights are on their way already."""
    x_buffers, _, filled, emptied = ring
    STEP: gl.constexpr = x_buffers.shape[2]
    LAYOUT: gl.constexpr = in_rows(STEP, x_buffers.dtype.primitive_bitwidth)
    ROWS: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    tickets = table_ptr + (UP_TICKETS if PRODUCT.activation != "" else DOWN_TICKETS)
    tiles = fresh(table_ptr + TILE_COUNT)
    work = find(table_ptr, gl.program_id(0), tiles, PRODUCT, TILE)
    # A new barrier counts as past phase 1, so the first round does not wait.
    stage, phase, mail_phase, ahead = 0, 1, 1, AHEAD * 1
    while work[2] > 0:
        xs = ()
        for group in gl.static_range(2):
            skip = group * GROUP_ROWS
            xs += (x_rows(tokens_ptr, work[1] + skip, work[2] - skip, GROUP_ROWS, ROWS),)
        if TILE.spare > 0:
            more = x_rows(tokens_ptr, work[1] + TILE.rows, work[2] - TILE.rows, TILE.spare, ROWS)
        _post(mail, work, mail_phase)
        for step in range((PRODUCT.depth + STEP - 1) // STEP):
            mbarrier.wait(emptied.index(stage), phase)
            load_weights(weights, ring, work, step, stage, step >= ahead, PRODUCT, TILE)
            if TILE.paired:
                if step % 2 == 0 and (step + 1) * STEP < PRODUCT.depth:
                    _prefetch(weights[2] + (step + 1) * STEP, work, PRODUCT, TILE)
            for group in gl.static_range(2):
                _load_x(x_buffers.index(2 * stage + group), x_ptr, xs[group], step, PRODUCT, LAYOUT)
            if TILE.spare > 0:
                if work[2] > TILE.rows:
                    _load_x(spares.index(stage), x_ptr, more, step, PRODUCT, LAYOUT)
            async_copy.mbarrier_arrive(filled.index(stage), increment_count=False)
            stage, phase = advance(stage, phase, TILE.stages)
        ticket = gl.num_programs(0) + gl.atomic_add(tickets, 1, sem="relaxed")
        work = find(table_ptr, ticket, tiles, PRODUCT, TILE)
        mail_phase, ahead = mail_phase ^ 1, 0
    _post(mail, work, mail_phase)
    async_copy.commit_group()
    async_copy.wait_group(0)
