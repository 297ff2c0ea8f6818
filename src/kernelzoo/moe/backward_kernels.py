"""The experts' backward pass in plain Triton. The gradient of x is `kernels.moe_down`'s work.

`formulas` explains slots, rows and bounds. Each sum runs in a fixed order, with no atomics.
"""

import triton
import triton.language as tl

from ..mlp.activations import widen
from ..runtime.pdl import gdc_wait
from .formulas import local_experts, rows_of_expert, weight_tile
from .gating import gating_gradients
from .kernels import gemm, inside, look_up, store, store_projected


@triton.jit
def _load(ptr, row, exists, column, WIDTH: tl.constexpr):
    pointers = ptr + row.to(tl.int64)[None, :] * WIDTH + column[:, None]
    return tl.load(pointers, exists[None, :] & (column < WIDTH)[:, None], 0.0)


@triton.jit
def _load_projected(ptr, row, exists, left, COLUMNS: tl.constexpr, GEMM: tl.constexpr):
    """Return what `store_projected` stored."""
    if GEMM.interleaved:
        both = _load(ptr, row, exists, 2 * left + tl.arange(0, 2 * COLUMNS), 2 * GEMM.width)
        return both.reshape((COLUMNS, 2, row.shape[0])).permute((0, 2, 1)).split()
    else:
        gate = _load(ptr, 2 * row, exists, left + tl.arange(0, COLUMNS), GEMM.width)
        return gate, _load(ptr, 2 * row + 1, exists, left + tl.arange(0, COLUMNS), GEMM.width)


@triton.jit
def moe_hidden_gradient(
    weight_ptr,
    grad_ptr,
    projected_ptr,
    row_weights_ptr,
    grad_projected_ptr,
    weighted_ptr,
    terms_ptr,
    table_ptr,
    tokens_ptr,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
):
    """Gather the result's gradient, multiply it by w2, and store all of `gating_gradients`."""
    ACROSS: tl.constexpr = (GEMM.width + TILE.weight_rows - 1) // TILE.weight_rows
    gdc_wait(PDL)
    wanted, expert, across, row, exists = look_up(table_ptr, ACROSS, TILE)
    if wanted:
        left = across * TILE.weight_rows
        column = left + tl.arange(0, TILE.weight_rows)
        token, operands = tl.load(tokens_ptr + row, exists, 0), (grad_ptr, None, weight_ptr, None)
        grad = gemm(operands, expert, inside(column, GEMM), token, exists, GEMM, TILE)
        mask = exists[None, :] & (column < GEMM.width)[:, None]
        gate, up = _load_projected(projected_ptr, row, exists, left, column.shape[0], GEMM)
        weight = tl.load(row_weights_ptr + row, exists, 0.0)[None, :]
        grad_gate, grad_up, weighted, terms = gating_gradients(grad, weight, gate, up, GEMM)
        tl.debug_barrier()  # The gradients may take the place of what other threads still read.
        store_projected(grad_projected_ptr, grad_gate, grad_up, row, exists, left, GEMM)
        if weighted_ptr is not None:
            store(weighted_ptr, weighted, row, exists, column, GEMM.width)
        total = tl.sum(tl.where(mask, terms, 0.0), 0)
        tl.store(terms_ptr + row.to(tl.int64) * ACROSS + across, total, exists)


@triton.jit
def moe_weight_gradient(
    dense_ptr,
    out_ptr,
    gathered_ptr,
    tokens_ptr,
    bounds_ptr,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
):
    """GEMM is a `specs.WeightGemm`. An expert without rows gets zeros."""
    EXACT: tl.constexpr = dense_ptr.dtype.element_ty.is_fp32()
    expert, first_i, first_j = weight_tile(tl.program_id(0), GEMM, TILE)
    i = (first_i + tl.arange(0, TILE.gathered))[:, None]
    j = (first_j + tl.arange(0, TILE.dense))[None, :]
    gdc_wait(PDL)
    first, end = rows_of_expert(bounds_ptr, expert, True)
    acc = tl.zeros((i.shape[0], j.shape[1]), tl.float64 if EXACT else tl.float32)
    for start in tl.range(first, end, TILE.block_k, num_stages=TILE.stages):
        row = start + tl.arange(0, TILE.block_k)
        token, exists = tl.load(tokens_ptr + row, row < end, 0).to(tl.int64), row < end
        lefts = gathered_ptr + token[None, :] * GEMM.gathered_stride + i
        rights = dense_ptr + row.to(tl.int64)[:, None] * GEMM.dense + j
        left = tl.load(lefts, exists[None, :] & (i < GEMM.gathered), 0.0)
        right = tl.load(rights, exists[:, None] & (j < GEMM.dense), 0.0)
        if EXACT:
            acc = tl.dot(left.to(tl.float64), right.to(tl.float64), acc, out_dtype=tl.float64)
        else:
            acc = tl.dot(left, right, acc)
    out_ptr += expert.to(tl.int64) * GEMM.gathered * GEMM.dense
    if GEMM.transposed:
        out_ptr += j.to(tl.int64) * GEMM.gathered + i
    else:
        out_ptr += i.to(tl.int64) * GEMM.dense + j
    tl.store(out_ptr, acc, (i < GEMM.gathered) & (j < GEMM.dense))


@triton.jit
def moe_bias_gradient(
    values_ptr,
    out_ptr,
    bounds_ptr,
    tokens_ptr,
    row_weights_ptr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Add up each expert's rows of values. Given `tokens_ptr`, those are gathered and weighted."""
    ACROSS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    expert = tl.program_id(0) // ACROSS
    column = tl.program_id(0) % ACROSS * BLOCK + tl.arange(0, BLOCK)
    gdc_wait(PDL)
    first, end = rows_of_expert(bounds_ptr, expert, True)
    total = widen(tl.zeros((ROWS, BLOCK), values_ptr.dtype.element_ty))
    for start in range(first, end, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        exists = row < end
        if tokens_ptr is None:
            source, weight = row, 1.0
        else:
            source = tl.load(tokens_ptr + row, exists, 0)
            weight = tl.load(row_weights_ptr + row, exists, 0.0)
        pointers = values_ptr + source.to(tl.int64) * STRIDE + column[None, :]
        total += widen(tl.load(pointers, exists & (column < WIDTH)[None, :], 0.0)) * weight
    tl.store(out_ptr + expert.to(tl.int64) * WIDTH + column, tl.sum(total, 0), column < WIDTH)


@triton.jit(do_not_specialize=["slots"])
def moe_router_gradient(
    terms_ptr,
    positions_ptr,
    out_ptr,
    bias_ptr,
    grad_ptr,
    ids_ptr,
    map_ptr,
    slots,
    GLOBAL: tl.constexpr,
    TOP_K: tl.constexpr,
    TERMS: tl.constexpr,
    GEMM: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Add up the terms that each slot's row got from the GEMM, and any that w2's bias adds."""
    slot, index = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS), tl.arange(0, BLOCK)[None, :]
    gdc_wait(PDL)
    row = tl.load(positions_ptr + slot, slot < slots, -1).to(tl.int64)[:, None]
    total = widen(tl.zeros((SLOTS, BLOCK), grad_ptr.dtype.element_ty))
    for start in range(0, TERMS, BLOCK):
        term = start + index
        total += tl.load(terms_ptr + row * TERMS + term, (row >= 0) & (term < TERMS), 0.0)
    if bias_ptr is not None:
        expert = local_experts(ids_ptr, map_ptr, slot, slots, GLOBAL, GEMM.experts).to(tl.int64)
        biases = bias_ptr + expert[:, None] * GEMM.k
        grads = grad_ptr + (slot // TOP_K).to(tl.int64)[:, None] * GEMM.x_stride
        for start in range(0, GEMM.k, BLOCK):
            column = start + index
            mask = (row >= 0) & (column < GEMM.k)
            bias, grad = tl.load(biases + column, mask, 0.0), tl.load(grads + column, mask, 0.0)
            total += widen(bias) * widen(grad)
    tl.store(out_ptr + slot, tl.sum(total, 1).to(tl.float32), slot < slots)
