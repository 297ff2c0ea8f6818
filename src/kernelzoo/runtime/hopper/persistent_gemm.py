"""A persistent, warp-specialised 16-bit GEMM for sm_90, whose epilogue overlaps the next main loop.

A CTA stays on its SM and works through output tiles of 128 rows. One producer thread loads operands
by TMA into the stages of a `tma_pipeline`. Two consumer warp groups each compute 64 rows.

A consumer rounds its finished accumulators to 16 bits, which halves their registers, and starts the
next tile at once. It runs the finished tile's epilogue in parts, between the K steps of the next,
while the other consumer has the tensor cores.

Each part passes through one of the `slots`. A TMA instruction holds up its thread for over a
hundred cycles, so each consumer has a mover: a thread that stores its slots, and loads them anew.

TILE is a `pipeline_launch.Tile`.
"""

from typing import Any

from ..gluon import constexpr_function, gl, jit
from ..pdl import gdc_wait
from ..rows import grouped_order
from .gemm_pipeline import WARPGROUP_ROWS, advance
from .layouts import accumulator_layout
from .pairs import halves, packed, widened
from .slots import buffer_of, mark_written, new_slots, refill, store_slot, wait_until_ready, write
from .tma_pipeline import (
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
    run_ptx,
    thread_index,
    wait_for_consumers,
)

_BOX = gl.constexpr(64)
"""The values in a swizzled line of 128 bytes. It is the K of a stage, and a box's height too."""


@constexpr_function
def _dtype(element: str) -> object:
    return gl.bfloat16 if element == "bf16" else gl.float16


@constexpr_function
def _later_steps(tile: Any, term: int | None) -> int:
    """The K steps of one term after the first, or of all those."""
    steps: list[int] = [-(-k // _BOX.value) for k in tile.later_ks]
    return sum(steps) if term is None else steps[term - 1]


@jit
def _grid(rows, TILE: gl.constexpr):
    return gl.cdiv(rows, 2 * WARPGROUP_ROWS * TILE.cluster), gl.cdiv(TILE.width, TILE.columns)


@jit
def _own_tiles(rows, TILE: gl.constexpr):
    """Return the start, end and step of this CTA's tiles."""
    down, across = _grid(rows, TILE)
    return gl.program_id(0) // TILE.cluster, down * across, gl.num_programs(0) // TILE.cluster


@jit
def _corner(tile, rows, TILE: gl.constexpr, group):
    """TMA is slow to fill rows past the end, so a warp group moves back to end on the last row.

    Some rows are then written twice, and there must be at least 64.
    """
    down, across = _grid(rows, TILE)
    row, column = tile // across, tile % across
    if TILE.group_m > 1:
        row, column = grouped_order(tile, down, across, TILE.group_m)
    row = (2 * (TILE.cluster * row + gl.program_id(0) % TILE.cluster) + group) * WARPGROUP_ROWS
    return row if TILE.in_place else gl.minimum(row, rows - WARPGROUP_ROWS), column * TILE.columns


@jit
def _load(
    KERNEL: gl.constexpr,
    PLACE: gl.constexpr,
    source,
    stage,
    BOX: gl.constexpr,
    TRANSPOSED: gl.constexpr,
    CLUSTER: gl.constexpr,
):
    """`source` is the first row of x or column of the result, and the K step."""
    index, k = source[0], source[1] * _BOX
    row, column = (k, index) if TRANSPOSED else (index, k)
    load_box(KERNEL, PLACE, row, column, stage[0] + BOX * BOX_BYTES, stage[1], CLUSTER)


@jit
def _produce(pipeline, rows, k, KERNEL: gl.constexpr, TILE: gl.constexpr):
    TERMS: gl.constexpr = TILE.terms
    BOXES: gl.constexpr = TILE.columns // _BOX
    start, count, stride = _own_tiles(rows, TILE)
    position = gl.to_tensor(0), gl.to_tensor(0)
    for tile in range(start, count, stride):
        upper, column = _corner(tile, rows, TILE, 0)
        lower = _corner(tile, rows, TILE, 1)[0]
        for term in gl.static_range(TERMS):
            for step in range(_later_steps(TILE, term) if term else gl.cdiv(k, _BOX)):
                stage = acquire(pipeline, position, TILE)
                if has_turn(step, TILE):
                    for box in gl.static_range(TILE.weights * BOXES):
                        _load(
                            KERNEL,
                            TERMS + term * TILE.weights + box // BOXES,
                            (column + box % BOXES * _BOX, step),
                            stage,
                            2 + box,
                            TILE.transposed,
                            TILE.cluster,
                        )
                _load(KERNEL, term, (upper, step), stage, 0, TILE.left_transposed, 1)
                _load(KERNEL, term, (lower, step), stage, 1, TILE.left_transposed, 1)
                position = advance(position[0], position[1], TILE.stages)
    wait_for_consumers(pipeline, position, TILE)


@jit
def _part_corner(count, rows, group, TILE: gl.constexpr):
    """Return the first row and column of a warp group's part, after `count` others."""
    PARTS: gl.constexpr = TILE.columns // TILE.part
    start, _, stride = _own_tiles(rows, TILE)
    row, column = _corner(start + count // PARTS * stride, rows, TILE, group)
    return row, column + count % PARTS * TILE.part


@jit
def _move(pipeline, rows, group, KERNEL: gl.constexpr, TILE: gl.constexpr):
    """A mover's loop."""
    start, count, stride = _own_tiles(rows, TILE)
    PARTS: gl.constexpr = TILE.columns // TILE.part
    PIECES: gl.constexpr = TILE.pieces
    parts = gl.cdiv(count - start, stride) * PARTS
    for first in range(gl.minimum(TILE.slots, parts * PIECES)):
        row, column = _part_corner(first, rows, group, TILE)
        refill(pipeline, group * TILE.slots + first, row, column, KERNEL, TILE)
    slot, phase = 0, 0
    for part in range(parts):
        row, column = _part_corner(part, rows, group, TILE)
        for piece in gl.static_range(PIECES):
            own = group * TILE.slots + slot
            store_slot(pipeline, own, phase, row, column, piece, KERNEL, TILE)
            if TILE.sources == 0:
                refill(pipeline, own, 0, 0, KERNEL, TILE)
            elif part + TILE.slots < parts:
                top, left = _part_corner(part + TILE.slots, rows, group, TILE)
                refill(pipeline, own, top, left, KERNEL, TILE)
            slot, phase = advance(slot, phase, TILE.slots)


@jit
def _run_tma(pipeline, rows, k, KERNEL: gl.constexpr, TILE: gl.constexpr, PDL: gl.constexpr):
    """The first thread of a warp is the producer, and those of the next two are the movers."""
    cluster_sync(TILE)
    thread = thread_index()
    if thread == 0:
        prefetch_descriptors(KERNEL, TILE.operands + TILE.sources + TILE.results)
        gdc_wait(PDL)
        _produce(pipeline, rows, k, KERNEL, TILE)
    elif TILE.results > 0:
        if (thread == 32) | (thread == 64):
            gdc_wait(PDL)
            _move(pipeline, rows, thread // 64, KERNEL, TILE)


@jit
def unpacked(part, TILE: gl.constexpr):
    """Return a part's rounded values in fp32."""
    values = widened(part, _dtype(TILE.element))
    LAYOUT: gl.constexpr = accumulator_layout(values.shape[1], 16)
    return gl.convert_layout(values, LAYOUT, assert_trivial=True)


@jit
def rounded(part, TILE: gl.constexpr):
    """Return a part's values in their 16 bits, which takes no instruction."""
    values = halves(part, _dtype(TILE.element))
    return gl.convert_layout(values, accumulator_layout(values.shape[1], 16), assert_trivial=True)


@jit
def stateless(context, place, TILE: gl.constexpr):
    return gl.to_tensor(0)


@jit
def store_rounded(parts, buffers, state, context, place, PIECE: gl.constexpr, TILE: gl.constexpr):
    """The epilogue of a plain GEMM."""
    write(buffers[0], rounded(parts[0], TILE))
    return state


@jit
def _consume(
    pipeline,
    rows,
    k,
    context,
    begin: gl.constexpr,
    epilogue: gl.constexpr,
    TILE: gl.constexpr,
    PDL: gl.constexpr,
    WARPGROUP: gl.constexpr,
):
    """A consumer's loop: compute its rows of each tile, and run their epilogue.

    The parts rotate through the same registers, so that one copy of `epilogue` serves them all: a
    long one measures far slower when it is unrolled.
    """
    PARTS: gl.constexpr = TILE.columns // TILE.part
    PIECES: gl.constexpr = TILE.pieces
    TURNS: gl.constexpr = 2 * PARTS * PIECES + 1
    start, count, stride = _own_tiles(rows, TILE)
    cluster_sync(TILE)
    gdc_wait(PDL)
    # ptxas serialises all the GEMMs if the first loop might not run, or if the wait after it
    # stands at the top of the next loop.
    all_steps = gl.maximum(gl.cdiv(k, _BOX) + _later_steps(TILE, None), 1)
    position, slot, phase = (gl.to_tensor(0), gl.to_tensor(0)), 0, 0
    acc = new_accumulators(TILE.weights * TILE.columns, TILE.part, 16)
    acc, position = mma(acc, pipeline, position, 0, all_steps, TILE, WARPGROUP)
    acc = drain(acc, pipeline, position, all_steps, TILE)
    for tile in range(start, count, stride):
        parts = ()
        for i in gl.static_range(len(acc)):
            parts += (packed(acc[i], _dtype(TILE.element)),)
        steps = gl.where(tile + stride < count, all_steps, 0)
        step = gl.minimum(steps, 1)
        acc, position = mma(acc, pipeline, position, 0, step, TILE, WARPGROUP)
        # Opaque, or its divisions would be moved up to where the tensor cores wait for them.
        row, column = _corner(run_ptx("mov.u32 $0, $1;", tile), rows, TILE, WARPGROUP)
        state = begin(context, (row, column, 0), TILE)
        for part in range(PARTS):
            for piece in gl.static_range(PIECES):
                # The groups take turns, so that one of them is always multiplying.
                end = gl.cdiv((2 * (part * PIECES + piece) + 1 + WARPGROUP) * steps, TURNS)
                acc, position = mma(acc, pipeline, position, step, end, TILE, WARPGROUP)
                step, place = end, (row, column, part * TILE.part)
                if TILE.results == 0:
                    state = epilogue(parts, (), state, context, place, piece, TILE)
                else:
                    own = WARPGROUP * TILE.slots + slot
                    wait_until_ready(pipeline, own, phase)
                    buffers = (
                        buffer_of(pipeline, own, 0, TILE),
                        buffer_of(pipeline, own, 1, TILE),
                        buffer_of(pipeline, own, 2, TILE),
                    )
                    state = epilogue(parts, buffers, state, context, place, piece, TILE)
                    mark_written(pipeline, own)
                    slot, phase = advance(slot, phase, TILE.slots)
            parts = parts[1:] + parts[-1:]
        acc, position = mma(acc, pipeline, position, step, steps, TILE, WARPGROUP)
        acc = drain(acc, pipeline, position, steps, TILE)


@jit
def run_tiles(
    KERNEL: gl.constexpr,
    rows,
    k,
    context,
    begin: gl.constexpr,
    epilogue: gl.constexpr,
    TILE: gl.constexpr,
    PDL: gl.constexpr,
):
    """Split a CTA into its roles, and run the GEMM. `k` and `context` may be constants.

    For each tile a consumer gets a `state` from `begin(context, place, TILE)`. For each part it
    then calls `epilogue(parts, buffers, state, context, place, PIECE, TILE)`, which fills the
    buffers and returns the next state.

    - That part of the GEMM with weight i is `parts[i * len(parts) // TILE.weights]`.
    - `place` is the consumer's first row, the tile's first column, and the part's within the tile.
    - With sources, the buffers arrive with their values, and leave for as many results. Without,
      there is one buffer, and a call for each result, whose index is PIECE.
    """
    REGISTERS: gl.constexpr = TILE.registers
    pipeline = new_pipeline(TILE)
    if TILE.results > 0:
        new_slots(pipeline, TILE)
    # In the other order the consumers lose ptxas's uniform registers, and some values spill.
    gl.warp_specialize(
        [
            (_run_tma, (pipeline, rows, k, KERNEL, TILE, PDL)),
            (_consume, (pipeline, rows, k, context, begin, epilogue, TILE, PDL, 0)),
            (_consume, (pipeline, rows, k, context, begin, epilogue, TILE, PDL, 1)),
        ],
        [4, 4],
        [REGISTERS, REGISTERS],
    )
