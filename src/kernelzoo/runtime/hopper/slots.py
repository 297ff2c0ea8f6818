"""Slots of shared memory, through which an epilogue's values pass to and from TMA.

Each of the two consumer warp groups has a ring of TILE.slots. A slot has one buffer for each source
that is loaded into it, or one if there is none. A buffer is a swizzled box of 64 rows by TILE.part.
A slot is `ready` when a consumer may use it, and `written` when all its four warps have.

The slots lie just before a `tma_pipeline`, and after them come their barriers. They are in PTX, as
that is, so that one thread can run their TMA, and so that no warp waits for another.
"""

from ..gluon import constexpr_function, gl, jit
from .tma_pipeline import load_box, run_ptx, thread_index, wait_barrier, with_descriptor


@jit
def _ready(pipeline, slot):
    """`slot` counts through both rings. Its other barrier is 8 bytes on."""
    return pipeline - 1024 + 16 * slot


@jit
def buffer_of(pipeline, slot, BUFFER: gl.constexpr, TILE: gl.constexpr):
    return pipeline - TILE.ring_bytes + slot * TILE.slot_bytes + BUFFER * TILE.buffer_bytes


@jit
def new_slots(pipeline, TILE: gl.constexpr):
    """A warp starts barriers one by one. The first has the stages', so three others share these."""
    thread = thread_index()
    slot = gl.where(thread < 32, 2 * TILE.slots, thread % 32 * 3 + thread // 32 - 1)
    run_ptx(
        """{
        .reg .pred wanted;
        setp.lt.u32 wanted, $2, $3;
        @wanted mbarrier.init.shared::cta.b64 [$1], 1;
        @wanted mbarrier.init.shared::cta.b64 [$1 + 8], 4;
        fence.mbarrier_init.release.cluster;
        }""",
        _ready(pipeline, slot),
        slot,
        2 * TILE.slots,
    )


@jit
def refill(pipeline, slot, row, column, KERNEL: gl.constexpr, TILE: gl.constexpr):
    """For one thread. Make a slot ready, with a box of each source in it."""
    SOURCES: gl.constexpr = TILE.sources
    ready = _ready(pipeline, slot)
    BYTES: gl.constexpr = SOURCES * TILE.buffer_bytes
    run_ptx("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;", ready, BYTES)
    for i in gl.static_range(SOURCES):
        load_box(KERNEL, TILE.operands + i, row, column, buffer_of(pipeline, slot, i, TILE), ready)


@jit
def store_slot(
    pipeline,
    slot,
    phase,
    row,
    column,
    PIECE: gl.constexpr,
    KERNEL: gl.constexpr,
    TILE: gl.constexpr,
):
    """For one thread. Wait until a slot is written, store it, and wait until TMA has read it."""
    STORE: gl.constexpr = (
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [matrix, {$2, $3}], [$1]"
    )
    BUFFERS: gl.constexpr = TILE.buffers
    FIRST: gl.constexpr = TILE.operands + TILE.sources + PIECE * BUFFERS
    wait_barrier(_ready(pipeline, slot) + 8, phase)
    for i in gl.static_range(BUFFERS):
        run_ptx(
            with_descriptor(KERNEL, FIRST + i, STORE),
            buffer_of(pipeline, slot, i, TILE),
            column,
            row,
        )
    run_ptx("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;")


@jit
def wait_until_ready(pipeline, slot, phase):
    wait_barrier(_ready(pipeline, slot), phase)


@jit
def mark_written(pipeline, slot):
    run_ptx(
        """{
        .reg .pred first;
        fence.proxy.async.shared::cta;
        bar.warp.sync -1;
        elect.sync _|first, -1;
        @first mbarrier.arrive.shared::cta.b64 _, [$1 + 8];
        }""",
        _ready(pipeline, slot),
    )


@constexpr_function
def _matrix_ptx(part: int, store: bool) -> str:
    """Move 16 columns at a time. A lane names 16 bytes of a row, and the swizzle permutes those."""
    count = part // 4
    first, buffer = (count, 2 * count) if store else (0, count)
    moves = ""
    for block in range(part // 16):
        registers = ", ".join(f"${first + 4 * block + i}" for i in range(4))
        operands = f"[place], {{{registers}}}" if store else f"{{{registers}}}, [place]"
        moves += f"""xor.b32 place, start, {32 * block};
        {"st" if store else "ld"}matrix.sync.aligned.m8n8.x4.shared.b16 {operands};"""
    return f"""{{
    .reg .b32 thread, row, other, start, place;
    mov.u32 thread, %tid.x;
    bfe.u32 other, thread, 5, 2;
    bfi.b32 row, other, thread, 4, 28;
    and.b32 other, thread, 16;
    mad.lo.u32 start, row, {2 * part}, other;
    shr.u32 other, start, 3;
    and.b32 other, other, {2 * part - 16};
    xor.b32 start, start, other;
    add.u32 start, start, ${buffer};
    {moves}
    }}"""


@constexpr_function
def _constraints(part: int, store: bool) -> str:
    """16-bit values come in pairs, and the buffer's address once for each value."""
    return ",".join(["=r"] * (part // 4) + ["r"] * (part // 4 * (3 if store else 2)))


@jit
def write(buffer, values):
    """`values` have 16 bits, and the accumulators' layout."""
    PART: gl.constexpr = values.shape[1]
    PTX: gl.constexpr = _matrix_ptx(PART, True)
    operands = values.to(gl.float16, bitcast=True), buffer
    gl.inline_asm_elementwise(PTX, _constraints(PART, True), operands, gl.float16, False, PART // 2)


@constexpr_function
def _transposing_ptx() -> str:
    """A lane names 16 bytes of the line that one column of the values becomes."""
    moves = ""
    for block in range(4):
        registers = ", ".join(f"${16 + 4 * block + i}" for i in range(4))
        moves += f"""
        stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [start + {2048 * block}], {{{registers}}};"""
    return f"""{{
    .reg .b32 thread, line, unit, other, start;
    mov.u32 thread, %tid.x;
    bfe.u32 other, thread, 4, 1;
    bfi.b32 line, other, thread, 3, 29;
    bfe.u32 unit, thread, 3, 1;
    bfe.u32 other, thread, 5, 2;
    bfi.b32 unit, other, unit, 1, 2;
    and.b32 other, thread, 7;
    xor.b32 unit, unit, other;
    mad.lo.u32 start, line, 128, $32;
    mad.lo.u32 start, unit, 16, start;
    {moves}
    }}"""


@jit
def write_transposed(buffer, values):
    """As `write`, for 64 columns."""
    operands = values.to(gl.float16, bitcast=True), buffer
    RULES: gl.constexpr = _constraints(64, True)
    gl.inline_asm_elementwise(_transposing_ptx(), RULES, operands, gl.float16, False, 32)


@jit
def read(buffer, like):
    PART: gl.constexpr = like.shape[1]
    address = gl.full(like.shape, buffer, gl.int32, like.type.layout)
    PTX: gl.constexpr = _matrix_ptx(PART, False)
    RULES: gl.constexpr = _constraints(PART, False)
    bits = gl.inline_asm_elementwise(PTX, RULES, (address,), gl.float16, False, PART // 2)
    return bits.to(like.dtype, bitcast=True)
