"""Plain Triton kernels of the gated MLP, for every supported GPU.

The GEMMs' sizes and strides are multiples of 8. With PREFETCH, a program prefetches its weights
into L2 while the kernel before it is still running.
"""

import triton
import triton.language as tl

from ..runtime.pdl import gdc_wait, prefetch_rows
from ..runtime.rows import (
    column_indices,
    grouped_order,
    load_k_step,
    row_indices,
    tile_mask,
    tile_pointers,
)
from .activations import gated, gated_gradients, widen


@triton.jit
def _elementwise_tile(
    rows, WIDTH: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = row_indices((tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS, ROWS)
    column = column_indices(tl.program_id(0) % BLOCKS, WIDTH, ALIGN, ROWS, BLOCK)
    return row, column, tile_mask(row, rows, column, WIDTH, ROWS)


@triton.jit(do_not_specialize=["rows", "gate_stride", "up_stride"])
def gated_fwd(
    gate_ptr,
    up_ptr,
    hidden_ptr,
    rows,
    gate_stride,
    up_stride,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    row, column, mask = _elementwise_tile(rows, WIDTH, ALIGN, ROWS, BLOCK)
    gdc_wait(PDL)
    gate = tl.load(tile_pointers(gate_ptr, row, gate_stride, column, ALIGN), mask, 0.0)
    up = tl.load(tile_pointers(up_ptr, row, up_stride, column, ALIGN), mask, 0.0)
    hidden = gated(widen(gate), up, ACTIVATION)
    tl.store(tile_pointers(hidden_ptr, row, WIDTH, column, ALIGN), hidden, mask)


@triton.jit(do_not_specialize=["rows", "grad_stride", "gate_stride", "up_stride", "result_stride"])
def gated_bwd(
    grad_ptr,
    gate_ptr,
    up_ptr,
    grad_gate_ptr,
    grad_up_ptr,
    rows,
    grad_stride,
    gate_stride,
    up_stride,
    result_stride,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    row, column, mask = _elementwise_tile(rows, WIDTH, ALIGN, ROWS, BLOCK)
    gdc_wait(PDL)
    grad = tl.load(tile_pointers(grad_ptr, row, grad_stride, column, ALIGN), mask, 0.0)
    gate = tl.load(tile_pointers(gate_ptr, row, gate_stride, column, ALIGN), mask, 0.0)
    up = tl.load(tile_pointers(up_ptr, row, up_stride, column, ALIGN), mask, 0.0)
    grad_gate, grad_up = gated_gradients(grad, widen(gate), up, ACTIVATION)
    tl.store(tile_pointers(grad_gate_ptr, row, result_stride, column, ALIGN), grad_gate, mask)
    tl.store(tile_pointers(grad_up_ptr, row, result_stride, column, ALIGN), grad_up, mask)


@triton.jit
def _corner(rows, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Neighbouring programs share their weights, so that each weight leaves memory once."""
    row_tiles = tl.cdiv(rows, ROWS)
    first_row, first_column = tl.program_id(0) % row_tiles, tl.program_id(0) // row_tiles
    return first_row.to(tl.int64) * ROWS, first_column.to(tl.int64) * COLUMNS


@triton.jit
def _columns_to_prefetch(first_row, first_column, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.where(first_row == 0, tl.minimum(WIDTH - first_column, COLUMNS), 0)


@triton.jit
def _operand(ptr, stride, index, count, BLOCK_K: tl.constexpr, SPLIT_K: tl.constexpr = 1):
    """Return the pointers, K indices and row mask of an operand's first K step."""
    k = tl.arange(0, BLOCK_K)[None, :]
    index = index[:, None]
    if SPLIT_K > 1:
        k = tl.arange(0, SPLIT_K)[:, None, None] * BLOCK_K + k[None, :, :]
        index = index[None, :, :]
    return tile_pointers(ptr, index, stride, k, 8), k, index < count


@triton.jit
def _store_projections(
    gate, up, hidden_ptr, gate_ptr, up_ptr, place, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr
):
    """Round them as linear layers would, and store the hidden values, and both if they are kept."""
    row, column, mask = place
    gate, up = gate.to(hidden_ptr.dtype.element_ty), up.to(hidden_ptr.dtype.element_ty)
    tl.store(hidden_ptr + row * WIDTH + column, gated(widen(gate), up, ACTIVATION), mask)
    if gate_ptr is not None:  # The two halves of one buffer.
        tl.store(gate_ptr + row * (2 * WIDTH) + column, gate, mask)
        tl.store(up_ptr + row * (2 * WIDTH) + column, up, mask)


@triton.jit(do_not_specialize=["rows", "x_stride", "gate_stride", "up_stride"])
def gated_projection_fwd(
    x_ptr,
    gate_weight_ptr,
    up_weight_ptr,
    hidden_ptr,
    gate_ptr,
    up_ptr,
    rows,
    x_stride,
    gate_stride,
    up_stride,
    ACTIVATION: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
):
    """For few tokens: both projections, and the activation.

    A program takes any number of COLUMNS, in a tile of BLOCK.
    """
    first_row, first_column = _corner(rows, ROWS, COLUMNS)
    if PDL and PREFETCH:
        count = _columns_to_prefetch(first_row, first_column, WIDTH, COLUMNS)
        prefetch_rows(gate_weight_ptr + first_column * gate_stride, gate_stride, count, K)
        prefetch_rows(up_weight_ptr + first_column * up_stride, up_stride, count, K)
    row, column = first_row + tl.arange(0, ROWS), first_column + tl.arange(0, BLOCK)
    end = WIDTH if COLUMNS == BLOCK else tl.minimum(first_column + COLUMNS, WIDTH)
    xs = _operand(x_ptr, x_stride, row, rows, BLOCK_K)
    gate_weights = _operand(gate_weight_ptr, gate_stride, column, end, BLOCK_K)
    up_weights = _operand(up_weight_ptr, up_stride, column, end, BLOCK_K)
    gate, up = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    gdc_wait(PDL)
    for start in tl.range(0, K, BLOCK_K, num_stages=STAGES):
        x = load_k_step(xs, start, K, BLOCK_K)
        gate = tl.dot(x, load_k_step(gate_weights, start, K, BLOCK_K).T, gate)
        up = tl.dot(x, load_k_step(up_weights, start, K, BLOCK_K).T, up)
    row, column = row[:, None], column[None, :]
    place = row, column, (row < rows) & (column < end)
    _store_projections(gate, up, hidden_ptr, gate_ptr, up_ptr, place, ACTIVATION, WIDTH)


@triton.jit(do_not_specialize=["rows", "x_stride", "gate_stride", "up_stride"])
def gated_projection_fwd_tiled(
    x_ptr,
    gate_weight_ptr,
    up_weight_ptr,
    hidden_ptr,
    gate_ptr,
    up_ptr,
    rows,
    x_stride,
    gate_stride,
    up_stride,
    ACTIVATION: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    GROUP_M: tl.constexpr,
    PDL: tl.constexpr,
):
    """The same for many tokens, as one GEMM of twice the width.

    Two programs fit on an SM, so that one can multiply while the other is in its epilogue.
    """
    down, across = grouped_order(
        tl.program_id(0), tl.cdiv(rows, ROWS), tl.cdiv(WIDTH, COLUMNS), GROUP_M
    )
    row = down.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    both, k = tl.arange(0, 2 * COLUMNS)[:, None], tl.arange(0, BLOCK_K)[None, :]
    first_column = across.to(tl.int64) * COLUMNS
    # Past the end they repeat the last, which saves a mask in the loop.
    channel = tl.minimum(first_column + both % COLUMNS, WIDTH - 1)
    xs = tile_pointers(x_ptr, tl.minimum(row, rows - 1), x_stride, k, 8), k, k >= 0
    gate_rows = tile_pointers(gate_weight_ptr, channel, gate_stride, 0, 8)
    up_rows = tile_pointers(up_weight_ptr, channel, up_stride, 0, 8)
    weights = tl.where(both < COLUMNS, gate_rows, up_rows) + k, k, k >= 0
    acc = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
    gdc_wait(PDL)
    for start in tl.range(0, K, BLOCK_K, num_stages=STAGES):
        x = load_k_step(xs, start, K, BLOCK_K)
        acc = tl.dot(x, load_k_step(weights, start, K, BLOCK_K).T, acc)
    gate, up = acc.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
    column = first_column + tl.arange(0, COLUMNS)[None, :]
    place = row, column, (row < rows) & (column < WIDTH)
    _store_projections(gate, up, hidden_ptr, gate_ptr, up_ptr, place, ACTIVATION, WIDTH)


@triton.jit(do_not_specialize=["rows", "weight_stride"])
def down_projection_fwd(
    hidden_ptr,
    weight_ptr,
    out_ptr,
    rows,
    weight_stride,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
    STAGES: tl.constexpr,
    PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
):
    """A plain GEMM. Unlike cuBLAS's it uses PDL, so it starts before the hidden values are ready.

    Its tile is too small to divide among warps, so they use split-K, written as a batched `tl.dot`.
    """
    first_row, first_column = _corner(rows, ROWS, COLUMNS)
    if PDL and PREFETCH:
        count = _columns_to_prefetch(first_row, first_column, WIDTH, COLUMNS)
        prefetch_rows(weight_ptr + first_column * weight_stride, weight_stride, count, K)
    row, column = first_row + tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS)
    hiddens = _operand(hidden_ptr, K, row, rows, BLOCK_K, SPLIT_K)
    weights = _operand(weight_ptr, weight_stride, column, WIDTH, BLOCK_K, SPLIT_K)
    out = tl.zeros((SPLIT_K, ROWS, COLUMNS), tl.float32)
    gdc_wait(PDL)
    for start in tl.range(0, K, SPLIT_K * BLOCK_K, num_stages=STAGES):
        hidden = load_k_step(hiddens, start, K, SPLIT_K * BLOCK_K)
        weight = load_k_step(weights, start, K, SPLIT_K * BLOCK_K)
        out = tl.dot(hidden, tl.permute(weight, (0, 2, 1)), out)
    row, column = row[:, None], column[None, :]
    mask = (row < rows) & (column < WIDTH)
    tl.store(out_ptr + row * WIDTH + column, tl.sum(out, 0).to(out_ptr.dtype.element_ty), mask)
