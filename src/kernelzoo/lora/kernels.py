"""The adapters' thin GEMMs, which are bound by memory. One launch serves a whole group.

Each kernel has a slot of pointers for each of up to three adapters, and runs `launch.Jobs`. A job
pairs a wide matrix, which has a row for each token, with an adapter's `a` or `b`. Those are read in
their own dtype and rounded on the way, so fp32 adapters need no copies.
"""

import triton
import triton.language as tl

from ..mlp.activations import gated, widen
from ..runtime.pdl import gdc_wait
from .dropout import MULTIPLIERS

_FIRST, _SECOND = map(tl.constexpr, MULTIPLIERS)


@triton.jit
def _wide_tile(ptr, row, rows, column, JOB: tl.constexpr):
    mask = (row < rows) & (column < JOB.width)
    return tl.load(ptr + row.to(tl.int64) * JOB.stride + column, mask, 0.0)


@triton.jit
def _dropped(values, keys_ptr, row, rows, column, JOB: tl.constexpr):
    """`dropout.dropped` for a tile."""
    if JOB.threshold is not None:
        row_keys = tl.load(keys_ptr + JOB.row_keys + row * JOB.masks, row < rows, 0)
        column_keys = tl.load(keys_ptr + JOB.column_keys + column, column < JOB.width, 0)
        mixed = (row_keys ^ column_keys) * _FIRST
        values = tl.where((mixed ^ (mixed >> 15 & 0x1FFFF)) * _SECOND >= JOB.threshold, values, 0)
    return values


@triton.jit
def _adapter_tile(ptr, column, rank, JOB: tl.constexpr):
    mask = (column < JOB.width) & (rank >= 0) & (rank < JOB.rank)
    return tl.load(ptr + column * JOB.column_stride + rank * JOB.rank_stride, mask, 0.0)


@triton.jit
def _shrink(pointers, rows, JOB: tl.constexpr, JOBS: tl.constexpr):
    wide_ptr, adapter_ptr, keys_ptr, partials_ptr = pointers
    row = tl.program_id(0) * JOBS.rows + tl.arange(0, JOBS.rows)[:, None]
    rank = tl.program_id(2) % JOBS.rank_blocks * JOBS.ranks + tl.arange(0, JOBS.ranks)[None, :]
    steps = tl.cdiv(tl.cdiv(JOB.width, JOBS.block), tl.num_programs(1))
    first = tl.program_id(1) * steps
    acc = tl.zeros((JOBS.rows, JOBS.ranks), tl.float32)
    for step in tl.range(first, first + steps, num_stages=JOBS.stages):
        column = step * JOBS.block + tl.arange(0, JOBS.block)
        wide = _wide_tile(wide_ptr, row, rows, column[None, :], JOB)
        wide = _dropped(wide, keys_ptr, row, rows, column[None, :], JOB)
        acc = tl.dot(
            wide, _adapter_tile(adapter_ptr, column[:, None], rank, JOB).to(wide.dtype), acc
        )
    place = (tl.program_id(1).to(tl.int64) * rows + row) * JOBS.columns + JOB.first + rank
    tl.store(partials_ptr + place, acc, (row < rows) & (rank < JOB.columns))


@triton.jit(do_not_specialize=["rows"])
def lora_shrink(
    wide0_ptr,
    wide1_ptr,
    wide2_ptr,
    adapter0_ptr,
    adapter1_ptr,
    adapter2_ptr,
    keys_ptr,
    partials_ptr,
    rows,
    JOBS: tl.constexpr,
    PDL: tl.constexpr,
):
    """Multiply each wide matrix down to its adapter's rank, with split-K on grid axis 1."""
    gdc_wait(PDL)
    job = tl.program_id(2) // JOBS.rank_blocks
    if job == 0:
        _shrink((wide0_ptr, adapter0_ptr, keys_ptr, partials_ptr), rows, JOBS.job0, JOBS)
    if JOBS.job1 is not None:
        if job == 1:
            _shrink((wide1_ptr, adapter1_ptr, keys_ptr, partials_ptr), rows, JOBS.job1, JOBS)
    if JOBS.job2 is not None:
        if job == 2:
            _shrink((wide2_ptr, adapter2_ptr, keys_ptr, partials_ptr), rows, JOBS.job2, JOBS)


@triton.jit
def _pack(adapter_ptr, packed_ptr, program, PACK: tl.constexpr, JOBS: tl.constexpr):
    """Return the program's number among those that this job leaves over."""
    if PACK is not None:
        ACROSS: tl.constexpr = (PACK.columns + JOBS.ranks - 1) // JOBS.ranks
        COUNT: tl.constexpr = ACROSS * ((PACK.width + JOBS.block - 1) // JOBS.block)
        if (program >= 0) & (program < COUNT):
            column = program // ACROSS * JOBS.block + tl.arange(0, JOBS.block)[:, None]
            rank = program % ACROSS * JOBS.ranks + tl.arange(0, JOBS.ranks)[None, :]
            values = tl.zeros((JOBS.block, JOBS.ranks), tl.float32)
            if PACK.rank > 0:
                values = _adapter_tile(adapter_ptr, column, rank - PACK.first, PACK)
            place = PACK.start + column * PACK.packed_column_stride + rank * PACK.packed_rank_stride
            tl.store(packed_ptr + place, values, (column < PACK.width) & (rank < PACK.columns))
        program -= COUNT
    return program


@triton.jit(do_not_specialize=["rows", "splits"])
def lora_operands(
    adapter0_ptr,
    adapter1_ptr,
    adapter2_ptr,
    packed0_ptr,
    packed1_ptr,
    packed2_ptr,
    partials_ptr,
    low_ptr,
    rows,
    splits,
    factor0,
    factor1,
    factor2,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    SUMS: tl.constexpr,
    JOBS: tl.constexpr,
    PDL: tl.constexpr,
):
    """Write both operands of a GEMM's low-rank K steps, in its dtype and with their padding.

    The first programs pack the adapters. The others add up and scale `lora_shrink`'s partial sums.
    SECOND and THIRD are the first columns of those adapters.
    """
    gdc_wait(PDL)
    program = _pack(adapter0_ptr, packed0_ptr, tl.program_id(0), JOBS.job0, JOBS)
    program = _pack(adapter1_ptr, packed1_ptr, program, JOBS.job1, JOBS)
    program = _pack(adapter2_ptr, packed2_ptr, program, JOBS.job2, JOBS)
    if program >= 0:
        size = rows.to(tl.int64) * JOBS.columns
        place = program.to(tl.int64) * SUMS + tl.arange(0, SUMS)
        total = tl.zeros((SUMS,), tl.float32)
        for first in range(0, splits, 8):
            split = first + tl.arange(0, 8)[:, None]
            mask = (split < splits) & (place[None, :] < size)
            total += tl.sum(tl.load(partials_ptr + split * size + place[None, :], mask, 0.0), 0)
        column = place % JOBS.columns
        factor = tl.where(column < SECOND, factor0, tl.where(column < THIRD, factor1, factor2))
        tl.store(low_ptr + place, total * factor, place < size)


@triton.jit
def _gradient(pointers, program, rows, JOB: tl.constexpr, JOBS: tl.constexpr):
    """Return the program's number among those that this job leaves over."""
    if JOB is not None:
        wide_ptr, low_ptr, keys_ptr, out_ptr = pointers
        COUNT: tl.constexpr = (JOB.width + JOBS.block - 1) // JOBS.block
        if (program >= 0) & (program < COUNT):
            column = program * JOBS.block + tl.arange(0, JOBS.block)[None, :]
            rank = tl.program_id(1) * JOBS.ranks + tl.arange(0, JOBS.ranks)[None, :]
            acc = tl.zeros((JOBS.block, JOBS.ranks), tl.float32)
            for first in tl.range(0, rows, JOBS.rows, num_stages=JOBS.stages):
                row = first + tl.arange(0, JOBS.rows)[:, None]
                wide = _wide_tile(wide_ptr, row, rows, column, JOB)
                if JOB.activation is not None:
                    up = _wide_tile(wide_ptr + JOB.width, row, rows, column, JOB)
                    wide = gated(widen(wide), up, JOB.activation)
                wide = _dropped(wide, keys_ptr, row, rows, column, JOB)
                place = row.to(tl.int64) * JOBS.columns + JOB.first + rank
                low = tl.load(low_ptr + place, (row < rows) & (rank < JOB.columns), 0.0)
                acc = tl.dot(wide.T, low, acc)
            own = program * JOBS.block + tl.arange(0, JOBS.block)[:, None]
            mask = (own < JOB.width) & (rank < JOB.rank)
            tl.store(out_ptr + own * JOB.column_stride + rank * JOB.rank_stride, acc, mask)
        program -= COUNT
    return program


@triton.jit(do_not_specialize=["rows"])
def lora_adapter_gradients(
    grad0_ptr,
    grad1_ptr,
    grad2_ptr,
    grad_a0_ptr,
    grad_a1_ptr,
    grad_a2_ptr,
    grad_b0_ptr,
    grad_b1_ptr,
    grad_b2_ptr,
    x_ptr,
    low_ptr,
    grad_low_ptr,
    keys_ptr,
    rows,
    OF_A: tl.constexpr,
    OF_B: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program adds up all the tokens, for some columns of one `a` or rows of one `b`.

    With an activation, x holds gate and up values, and the layers' input is computed from them.
    """
    gdc_wait(PDL)
    left = tl.program_id(0)
    left = _gradient((x_ptr, grad_low_ptr, keys_ptr, grad_a0_ptr), left, rows, OF_A.job0, OF_A)
    left = _gradient((x_ptr, grad_low_ptr, keys_ptr, grad_a1_ptr), left, rows, OF_A.job1, OF_A)
    left = _gradient((x_ptr, grad_low_ptr, keys_ptr, grad_a2_ptr), left, rows, OF_A.job2, OF_A)
    left = _gradient((grad0_ptr, low_ptr, keys_ptr, grad_b0_ptr), left, rows, OF_B.job0, OF_B)
    left = _gradient((grad1_ptr, low_ptr, keys_ptr, grad_b1_ptr), left, rows, OF_B.job1, OF_B)
    _gradient((grad2_ptr, low_ptr, keys_ptr, grad_b2_ptr), left, rows, OF_B.job2, OF_B)


@triton.jit
def _expanded(total, pointers, row, rows, column, JOB: tl.constexpr, JOBS: tl.constexpr):
    if JOB is not None:
        low_ptr, packed_ptr, keys_ptr = pointers
        acc = tl.zeros(total.shape, tl.float32)
        for first in range(JOB.first, JOB.first + JOB.columns, 16):
            rank = first + tl.arange(0, 16)
            low = tl.load(
                low_ptr + row.to(tl.int64) * JOBS.columns + rank[None, :], row < rows, 0.0
            )
            a = tl.load(packed_ptr + rank[:, None] * JOB.width + column, column < JOB.width, 0.0)
            acc = tl.dot(low, a, acc)
        total += _dropped(acc, keys_ptr, row, rows, column, JOB)
    return total


@triton.jit(do_not_specialize=["rows"])
def lora_add_dropped(
    grad_x_ptr, grad_low_ptr, packed_ptr, keys_ptr, rows, JOBS: tl.constexpr, PDL: tl.constexpr
):
    """Add the adapters' terms to the gradient of x. With dropout they cannot be K steps."""
    row = tl.program_id(0) * JOBS.rows + tl.arange(0, JOBS.rows)[:, None]
    column = tl.program_id(1) * JOBS.block + tl.arange(0, JOBS.block)[None, :]
    gdc_wait(PDL)
    pointers = grad_low_ptr, packed_ptr, keys_ptr
    total = tl.zeros((JOBS.rows, JOBS.block), tl.float32)
    total = _expanded(total, pointers, row, rows, column, JOBS.job0, JOBS)
    total = _expanded(total, pointers, row, rows, column, JOBS.job1, JOBS)
    total = _expanded(total, pointers, row, rows, column, JOBS.job2, JOBS)
    total += _wide_tile(grad_x_ptr, row, rows, column, JOBS.job0).to(tl.float32)
    mask = (row < rows) & (column < JOBS.job0.width)
    tl.store(grad_x_ptr + row.to(tl.int64) * JOBS.job0.width + column, total, mask)
