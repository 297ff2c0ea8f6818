"""The gradient of the experts' weights on sm_90: a grouped GEMM whose K is each expert's rows.

With many experts K is short, and storing the results is most of the work. So a consumer warp group
hands its whole tile to TMA, and starts the next while that is stored.

The producer warp group fills a `tma_pipeline`, with the `gathered` operand by `cp.async` and the
`dense` one by TMA. Its scalars differ from thread to thread. It takes tiles from an atomic counter,
since their K differs, and notes beside each stage which tile that belongs to.

An expert's rows are padded at the front to whole steps. The dense operand's descriptor is [first
row, row after that, column], so TMA gives zeros for rows before the expert's first.

GEMM is a `specs.WeightGemm`, and TILE a `tiles.PersistentWeightTile`.
"""

from ...runtime.gluon import barrier, constexpr_function, gl, jit
from ...runtime.hopper.gemm_pipeline import advance
from ...runtime.hopper.slots import write, write_transposed
from ...runtime.hopper.tma_pipeline import (
    BOX_BYTES,
    drain,
    mma,
    new_accumulators,
    new_pipeline,
    repeated,
    run_ptx,
    thread_index,
    wait_until_empty,
    wait_until_full,
    with_descriptor,
)
from ...runtime.pdl import gdc_wait
from ..formulas import rows_of_expert, weight_tile

_BOX = gl.constexpr(64)
_BATCH = gl.constexpr(128)
"""The rows whose tokens are loaded together, a batch before they are needed."""
_ROWS_AT_ONCE = gl.constexpr(16)
"""Eight threads copy a row of a box."""


@jit
def _note(pipeline, stage):
    """Before the pipeline lie 1 KiB of notes, and before those the results."""
    return pipeline - 1024 + 16 * stage


@jit
def _rows(bounds_ptr, tile, GEMM, TILE):
    expert = weight_tile(tile, GEMM, TILE)[0]
    return rows_of_expert(bounds_ptr, expert, expert < GEMM.experts)


@jit
def _steps(rows, TILE):
    """An expert without rows has one step of padding, which gives it zeros."""
    return gl.maximum(gl.cdiv(rows[1] - rows[0], TILE.block_k), 1)


@jit
def _tokens(tokens_ptr, rows, top, thread):
    """Return the tokens that this thread copies in the batch from row `top`, or -1."""
    tokens = ()
    for i in gl.static_range(_BATCH // _ROWS_AT_ONCE):
        row = top + thread // 8 + i * _ROWS_AT_ONCE
        tokens += (gl.load(tokens_ptr + row, (row >= rows[0]) & (row < rows[1]), -1),)
    return tokens


@jit
def _gather(address, column_ptr, token, column, GEMM, TILE):
    """Copy 16 bytes of a token to each consumer's box."""
    COPY: gl.constexpr = "cp.async.cg.shared.global [$1], [$2], 16, $3;"
    source = column_ptr + token.to(gl.int64) * GEMM.gathered_stride
    for box in gl.static_range(2):
        exists = token >= 0
        if GEMM.gathered % TILE.gathered != 0:
            exists &= column + box * _BOX < GEMM.gathered
        target, size = address + box * BOX_BYTES, gl.where(exists, 16, 0)
        operands = target, (source + box * _BOX).to(gl.int64), size
        gl.inline_asm_elementwise(COPY, "=r,r,l,r", operands, gl.int32, False, 1)


@constexpr_function
def _load_ptx():
    return with_descriptor(
        "moe_weight_gradient_persistent",
        0,
        """.reg .b32 ahead, first;
        min.s32 ahead, $3, 0;
        max.s32 first, $3, 0;
        add.s32 first, first, $4;
        cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes
            [$1], [matrix, {$2, ahead, first}], [$5]""",
        rank=3,
    )


@constexpr_function
def _store_ptx():
    """Results that are first to leave L2 do not push the operands out."""
    return with_descriptor(
        "moe_weight_gradient_persistent",
        1,
        """.reg .b64 policy;
        createpolicy.fractional.L2::evict_first.b64 policy, 1.0;
        cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint
            [matrix, {$2, $3, $4}], [$1], policy;
        cp.async.bulk.commit_group""",
        rank=3,
    )


@jit
def _fill(pipeline, position, note, gathered_ptr, tokens, rows, top, thread, GEMM, TILE):
    """Load the step that starts at row `top`. Each warp's first thread asks TMA for one box."""
    _, left, right = weight_tile(note[0], GEMM, TILE)
    stage, full = wait_until_empty(pipeline, position, TILE)
    if thread % 32 == 0:
        NOTE: gl.constexpr = "st.shared.v4.b32 [$1], {$2, $3, $4, $4};"
        run_ptx(NOTE, _note(pipeline, position[0]), note[0], note[1], note[2])
        run_ptx("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;", full, BOX_BYTES)
        box = thread // 32
        target, column = stage + (2 + box) * BOX_BYTES, right + box * _BOX
        operands = target, column, top - rows[0], rows[0], full
        gl.inline_asm_elementwise(_load_ptx(), "=r,r,r,r,r,r", operands, gl.int32, False, 1)
    column = left + thread % 8 * 8
    swizzled = stage + thread // 8 * 128 + ((thread ^ thread // 8) & 7) * 16
    for i in gl.static_range(len(tokens)):
        address = swizzled + i * _ROWS_AT_ONCE * 128
        _gather(address, gathered_ptr + column, tokens[i], column, GEMM, TILE)
    run_ptx("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$1];", full)
    return advance(position[0], position[1], TILE.stages)


@jit
def _take_tile(counter_ptr, thread):
    """Only the first thread gets the count. Unlike `gl.atomic_add`, this does not wait for it."""
    TAKE: gl.constexpr = """{
        .reg .pred first;
        setp.eq.u32 first, $2, 0;
        @first atom.relaxed.gpu.global.add.u32 $0, [$1], 1;
        }"""
    operands = counter_ptr.to(gl.int64), thread
    return gl.inline_asm_elementwise(TAKE, "=r,l,r", operands, gl.int32, False, 1)


@jit
def _shared(value, address, thread):
    """Return the first thread's value to all."""
    if thread == 0:
        run_ptx("st.shared.b32 [$1], $2;", address, value)
    barrier()
    return run_ptx("ld.shared.b32 $0, [$1];", address)


@jit
def _produce(pipeline, gathered_ptr, tokens_ptr, bounds_ptr, GEMM, TILE, PDL):
    """A tile's index, its rows and its tokens each take a trip to L2, which earlier tiles hide."""
    EACH: gl.constexpr = TILE.block_k // _ROWS_AT_ONCE
    thread, programs = thread_index() & 127, gl.num_programs(0)
    tile, second = gl.program_id(0), gl.program_id(0) + programs
    third, position, turn = second + programs, (gl.to_tensor(0), gl.to_tensor(0)), 0
    gdc_wait(PDL)
    rows, second_rows = _rows(bounds_ptr, tile, GEMM, TILE), _rows(bounds_ptr, second, GEMM, TILE)
    tokens = _tokens(tokens_ptr, rows, rows[1] - _steps(rows, TILE) * TILE.block_k, thread)
    while weight_tile(tile, GEMM, TILE)[0] < GEMM.experts:
        second_top = second_rows[1] - _steps(second_rows, TILE) * TILE.block_k
        second_tokens = _tokens(tokens_ptr, second_rows, second_top, thread)
        third_rows = _rows(bounds_ptr, third, GEMM, TILE)
        taken = _take_tile(bounds_ptr + GEMM.counter, thread)
        steps = _steps(rows, TILE)
        note = tile, steps, (weight_tile(second, GEMM, TILE)[0] < GEMM.experts).to(gl.int32)
        for batch in range(rows[1] - steps * TILE.block_k, rows[1], _BATCH):
            later = _tokens(tokens_ptr, rows, batch + _BATCH, thread)
            for i in gl.static_range(_BATCH // TILE.block_k):
                top, own = batch + i * TILE.block_k, tokens[i * EACH : (i + 1) * EACH]
                if top < rows[1]:
                    position = _fill(
                        pipeline, position, note, gathered_ptr, own, rows, top, thread, GEMM, TILE
                    )
            tokens = later
        taken, turn = _shared(taken, _note(pipeline, TILE.stages + turn), thread), turn ^ 1
        tile, second, third = second, third, 3 * programs + taken
        rows, second_rows, tokens = second_rows, third_rows, second_tokens
    run_ptx("cp.async.wait_all;")


@jit
def _store(acc, pipeline, tile, GEMM, TILE, WARPGROUP: gl.constexpr):
    """Each warp's first thread hands one box to TMA."""
    DTYPE: gl.constexpr = gl.bfloat16 if TILE.element == "bf16" else gl.float16
    buffers = pipeline - TILE.ring_bytes + WARPGROUP * len(acc) * BOX_BYTES
    run_ptx("cp.async.bulk.wait_group.read 0;")
    barrier()
    for box in gl.static_range(len(acc)):
        if GEMM.transposed:
            write_transposed(buffers + box * BOX_BYTES, acc[box].to(DTYPE))
        else:
            write(buffers + box * BOX_BYTES, acc[box].to(DTYPE))
    run_ptx("fence.proxy.async.shared::cta;")
    barrier()
    thread = thread_index() & 127
    if thread % 32 == 0:
        expert, left, right = weight_tile(tile, GEMM, TILE)
        left, right = left + WARPGROUP * _BOX, right + thread // 32 * _BOX
        column, row = (left, right) if GEMM.transposed else (right, left)
        buffer = buffers + thread // 32 * BOX_BYTES
        run_ptx(_store_ptx(), buffer, column, row, expert)


@jit
def _consume(pipeline, GEMM, TILE, WARPGROUP: gl.constexpr):
    """It need not wait for earlier kernels, since the producer has when a stage is full."""
    READ: gl.constexpr = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
    position, more = (gl.to_tensor(0), gl.to_tensor(0)), gl.to_tensor(1)
    acc = new_accumulators(TILE.dense, _BOX, 16)
    while more != 0:
        wait_until_full(pipeline, position, TILE)
        address = (_note(pipeline, position[0]),)
        note = gl.inline_asm_elementwise(
            READ, "=r,=r,=r,=r,r", address, repeated(gl.int32, 4), False, 1
        )
        steps, more = gl.maximum(note[1], 1), note[2]
        acc, position = mma(acc, pipeline, position, 0, steps, TILE, WARPGROUP)
        acc = drain(acc, pipeline, position, steps, TILE)
        _store(acc, pipeline, note[0], GEMM, TILE, WARPGROUP)
    run_ptx("cp.async.bulk.wait_group.read 0;")


@jit
def moe_weight_gradient_persistent(
    dense_desc,
    out_desc,
    gathered_ptr,
    tokens_ptr,
    bounds_ptr,
    GEMM: gl.constexpr,
    TILE: gl.constexpr,
    PDL: gl.constexpr,
):
    pipeline = new_pipeline(TILE, 4 * 32 + 4)  # Each thread's copies, and each warp's box.
    gl.warp_specialize(
        [
            (_produce, (pipeline, gathered_ptr, tokens_ptr, bounds_ptr, GEMM, TILE, PDL)),
            (_consume, (pipeline, GEMM, TILE, 0)),
            (_consume, (pipeline, GEMM, TILE, 1)),
        ],
        [4, 4],
        [200, 200],
    )
