"""The adapters' thin GEMMs, which are bound by memory. One launch serves a whole group.

Each kernel has three slots for adapters, each with pointers and a `launch.Job` or None. A job pairs
a wide matrix, which has a row for each token, with an adapter's `a` or `b`. Those are read in their
own dtype and rounded on the way, so fp32 adapters need no copies. TILE is a `launch.Tiling`.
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
def _shrink(
    wide_ptr, adapter_ptr, keys_ptr, partials_ptr, rows, JOB: tl.constexpr, TILE: tl.constexpr
):
    row = tl.program_id(0) * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    rank = tl.program_id(2) % TILE.rank_blocks * TILE.ranks + tl.arange(0, TILE.ranks)[None, :]
    steps = tl.cdiv(tl.cdiv(JOB.width, TILE.block), tl.num_programs(1))
    first = tl.program_id(1) * steps
    acc = tl.full((TILE.rows, TILE.ranks), 0.0, tl.float32)
    for step in tl.range(first, first + steps, num_stages=TILE.stages):
        column = step * TILE.block + tl.arange(0, TILE.block)
        wide = _wide_tile(wide_ptr, row, rows, column[None, :], JOB)
        wide = _dropped(wide, keys_ptr, row, rows, column[None, :], JOB)
        acc = tl.dot(
            wide, _adapter_tile(adapter_ptr, column[:, None], rank, JOB).to(wide.dtype), acc
        )
    place = (tl.program_id(1).to(tl.int64) * rows + row) * TILE.columns + JOB.first + rank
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
    JOB0: tl.constexpr,
    JOB1: tl.constexpr,
    JOB2: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
):
    """Multiply each wide matrix down to its adapter's rank, with split-K on grid axis 1."""
    gdc_wait(PDL)
    job = tl.program_id(2) // TILE.rank_blocks
    if job == 0:
        _shrink(wide0_ptr, adapter0_ptr, keys_ptr, partials_ptr, rows, JOB0, TILE)
    if JOB1 is not None:
        if job == 1:
            _shrink(wide1_ptr, adapter1_ptr, keys_ptr, partials_ptr, rows, JOB1, TILE)
    if JOB2 is not None:
        if job == 2:
            _shrink(wide2_ptr, adapter2_ptr, keys_ptr, partials_ptr, rows, JOB2, TILE)


@triton.jit
def _pack(adapter_ptr, packed_ptr, program, PACK: tl.constexpr, TILE: tl.constexpr):
    """Return the program's number among those that this job leaves over."""
    if PACK is not None:
        ACROSS: tl.constexpr = (PACK.columns + TILE.ranks - 1) // TILE.ranks
        COUNT: tl.constexpr = ACROSS * ((PACK.width + TILE.block - 1) // TILE.block)
        if (program >= 0) & (program < COUNT):
            column = program // ACROSS * TILE.block + tl.arange(0, TILE.block)[:, None]
            rank = program % ACROSS * TILE.ranks + tl.arange(0, TILE.ranks)[None, :]
            values = tl.full((TILE.block, TILE.ranks), 0.0, tl.float32)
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
    JOB0: tl.constexpr,
    JOB1: tl.constexpr,
    JOB2: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
):
    """Write both operands of a GEMM's low-rank K steps, in its dtype and with their padding.

    The first programs pack the adapters. The others add up and scale `lora_shrink`'s partial sums.
    SECOND and THIRD are the first columns of those adapters.
    """
    gdc_wait(PDL)
    program = _pack(adapter0_ptr, packed0_ptr, tl.program_id(0), JOB0, TILE)
    program = _pack(adapter1_ptr, packed1_ptr, program, JOB1, TILE)
    program = _pack(adapter2_ptr, packed2_ptr, program, JOB2, TILE)
    if program >= 0:
        size = rows.to(tl.int64) * TILE.columns
        place = program.to(tl.int64) * SUMS + tl.arange(0, SUMS)
        total = tl.zeros((SUMS,), tl.float32)
        for first in range(0, splits, 8):
            split = first + tl.arange(0, 8)[:, None]
            mask = (split < splits) & (place[None, :] < size)
            total += tl.sum(tl.load(partials_ptr + split * size + place[None, :], mask, 0.0), 0)
        column = place % TILE.columns
        factor = tl.where(column < SECOND, factor0, tl.where(column < THIRD, factor1, factor2))
        tl.store(low_ptr + place, total * factor, place < size)


@triton.jit
def _gradient(
    wide_ptr, low_ptr, keys_ptr, out_ptr, program, rows, JOB: tl.constexpr, TILE: tl.constexpr
):
    """Return the program's number among those that this job leaves over."""
    if JOB is not None:
        COUNT: tl.constexpr = (JOB.width + TILE.block - 1) // TILE.block
        if (program >= 0) & (program < COUNT):
            column = program * TILE.block + tl.arange(0, TILE.block)[None, :]
            rank = tl.program_id(1) * TILE.ranks + tl.arange(0, TILE.ranks)[None, :]
            acc = tl.full((TILE.block, TILE.ranks), 0.0, tl.float32)
            for first in tl.range(0, rows, TILE.rows, num_stages=TILE.stages):
                row = first + tl.arange(0, TILE.rows)[:, None]
                wide = _wide_tile(wide_ptr, row, rows, column, JOB)
                if JOB.activation is not None:
                    up = _wide_tile(wide_ptr + JOB.width, row, rows, column, JOB)
                    wide = gated(widen(wide), up, tl.constexpr(JOB.activation))
                wide = _dropped(wide, keys_ptr, row, rows, column, JOB)
                place = row.to(tl.int64) * TILE.columns + JOB.first + rank
                low = tl.load(low_ptr + place, (row < rows) & (rank < JOB.columns), 0.0)
                acc = tl.dot(wide.T, low, acc)
            own = program * TILE.block + tl.arange(0, TILE.block)[:, None]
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
    A0: tl.constexpr,
    A1: tl.constexpr,
    A2: tl.constexpr,
    B0: tl.constexpr,
    B1: tl.constexpr,
    B2: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program adds up all the tokens, for some columns of one `a` or rows of one `b`.

    With an activation, x holds gate and up values, and the layers' input is computed from them.
    """
    gdc_wait(PDL)
    left = tl.program_id(0)
    left = _gradient(x_ptr, grad_low_ptr, keys_ptr, grad_a0_ptr, left, rows, A0, TILE)
    left = _gradient(x_ptr, grad_low_ptr, keys_ptr, grad_a1_ptr, left, rows, A1, TILE)
    left = _gradient(x_ptr, grad_low_ptr, keys_ptr, grad_a2_ptr, left, rows, A2, TILE)
    left = _gradient(grad0_ptr, low_ptr, keys_ptr, grad_b0_ptr, left, rows, B0, TILE)
    left = _gradient(grad1_ptr, low_ptr, keys_ptr, grad_b1_ptr, left, rows, B1, TILE)
    _gradient(grad2_ptr, low_ptr, keys_ptr, grad_b2_ptr, left, rows, B2, TILE)


@triton.jit
def _expanded(total, pointers, row, rows, column, JOB: tl.constexpr, TILE: tl.constexpr):
    if JOB is not None:
        low_ptr, packed_ptr, keys_ptr = pointers
        acc = tl.zeros(total.shape, tl.float32)
        for first in range(JOB.first, JOB.first + JOB.columns, 16):
            rank = first + tl.arange(0, 16)
            low = tl.load(
                low_ptr + row.to(tl.int64) * TILE.columns + rank[None, :], row < rows, 0.0
            )
            a = tl.load(packed_ptr + rank[:, None] * JOB.width + column, column < JOB.width, 0.0)
            acc = tl.dot(low, a, acc)
        total += _dropped(acc, keys_ptr, row, rows, column, JOB)
    return total


@triton.jit(do_not_specialize=["rows"])
def lora_add_dropped(
    grad_x_ptr,
    grad_low_ptr,
    packed_ptr,
    keys_ptr,
    rows,
    JOB0: tl.constexpr,
    JOB1: tl.constexpr,
    JOB2: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
):
    """Add the adapters' terms to the gradient of x. With dropout they cannot be K steps."""
    row = tl.program_id(0) * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    column = tl.program_id(1) * TILE.block + tl.arange(0, TILE.block)[None, :]
    gdc_wait(PDL)
    pointers = grad_low_ptr, packed_ptr, keys_ptr
    total = tl.full((TILE.rows, TILE.block), 0.0, tl.float32)
    total = _expanded(total, pointers, row, rows, column, JOB0, TILE)
    total = _expanded(total, pointers, row, rows, column, JOB1, TILE)
    total = _expanded(total, pointers, row, rows, column, JOB2, TILE)
    total += _wide_tile(grad_x_ptr, row, rows, column, JOB0).to(tl.float32)
    mask = (row < rows) & (column < JOB0.width)
    tl.store(grad_x_ptr + row.to(tl.int64) * JOB0.width + column, total, mask)
