"""The experts' projections in plain Triton, for any size, dtype, layout and GPU.

Weights are the GEMMs' left operand. On Hopper that one must have 64 rows, and an expert may
have only one token. `formulas` explains slots, rows and the table.

On one token in bf16, none of these gains over 1.5%: prefetching the likely weights before the wait,
letting the next kernel start earlier, or fewer stages. Nor do these on 8 to 64 tokens in block FP8:
that prefetch, a longer one in the down projection, or quantising in the up projection's epilogue.
"""

import triton
import triton.language as tl

from ..runtime.pdl import gdc_wait, prefetch_lines
from .formulas import (
    ROW_COUNT,
    SCALE_BLOCK,
    TILE_COUNT,
    load_cg,
    local_experts,
    locate,
    weight_scale_pointers,
)
from .gating import hidden_values


@triton.jit
def _route_here(ids_ptr, map_ptr, slots, GLOBAL, GEMM, ACROSS, ROWS: tl.constexpr):
    """Route slots that all fit in one tile. An expert's work falls to the programs of its first.

    Returns what `look_up` does, and the slot's row and the number of rows for others to record.
    """
    own, slot = tl.program_id(0) // ACROSS, tl.arange(0, ROWS)
    experts = local_experts(ids_ptr, map_ptr, slot, slots, GLOBAL, GEMM.experts)
    expert = tl.sum(tl.where(slot == own, experts, 0))
    member = experts == expert
    first = tl.sum(((experts >= 0) & (experts < expert)).to(tl.int32))
    earlier = tl.sum((member & (slot < own)).to(tl.int32))
    row = first + tl.cumsum(member.to(tl.int32)) - 1
    work = (expert >= 0) & (earlier == 0), expert, tl.program_id(0) % ACROSS, row, member
    return work, tl.where(expert >= 0, first + earlier, -1), tl.sum((experts >= 0).to(tl.int32))


@triton.jit
def look_up(table_ptr, ACROSS: tl.constexpr, TILE: tl.constexpr):
    """Return whether there is work, its expert and column tile, its rows, and which exist."""
    tiles = load_cg(table_ptr + TILE_COUNT)
    expert, first, count, across = locate(table_ptr, tl.program_id(0), tiles, ACROSS, TILE)
    index = tl.arange(0, TILE.rows)
    return count > 0, expert, across, first + index, index < count


@triton.jit
def inside(column, GEMM: tl.constexpr):
    """Replace columns past the end with ones that exist."""
    if GEMM.transposed:  # Triton sees through this that neighbours can be loaded together.
        return column % GEMM.width
    else:
        return tl.minimum(column, GEMM.width - 1)


@triton.jit
def _rows_of(weight_ptr, expert, weight_row, GEMM: tl.constexpr):
    start = expert.to(tl.int64) * GEMM.expert_stride
    return (weight_ptr + start + weight_row.to(tl.int64) * GEMM.row_stride)[:, None]


@triton.jit
def _block_scale_pointers(ptr, expert, weight_row, GEMM: tl.constexpr, TILE: tl.constexpr):
    """Point to the tile's one scale, or else to that of its up rows and that of its gate rows.

    Only where those straddle two blocks does each row load its own, which is slower. Rows that
    stand in for those past the end are never later than the last real one.
    """
    tl.static_assert(SCALE_BLOCK % TILE.weight_rows == 0)
    if not GEMM.stacked:
        return (weight_scale_pointers(ptr, expert, tl.max(weight_row), GEMM),)
    elif GEMM.width % (TILE.weight_rows // 2) == 0:
        last = tl.max(weight_row)
        up = weight_scale_pointers(ptr, expert, last, GEMM)
        return up, weight_scale_pointers(ptr, expert, last - GEMM.width, GEMM)
    else:
        return (weight_scale_pointers(ptr, expert, weight_row[:, None], GEMM),)


@triton.jit
def gemm(operands, expert, weight_row, x_row, exists, GEMM: tl.constexpr, TILE: tl.constexpr):
    """Return the [weight rows, x rows] accumulators in fp32, with any FP8 scales applied."""
    x_ptr, x_scale_ptr, weight_ptr, weight_scale_ptr = operands
    EXACT: tl.constexpr = x_ptr.dtype.element_ty.is_fp32()
    BLOCK_K: tl.constexpr = TILE.block_k
    PART: tl.constexpr = min(BLOCK_K, SCALE_BLOCK) if GEMM.blocks else BLOCK_K
    x_row, k = x_row.to(tl.int64), tl.arange(0, PART)[None, :]
    xs = x_ptr + x_row[:, None] * GEMM.x_stride + k
    weights = _rows_of(weight_ptr, expert, weight_row, GEMM)
    weights += k.to(tl.int64) * GEMM.k_stride
    if x_scale_ptr is not None:
        x_scales = x_scale_ptr + x_row * GEMM.x_scale_stride
        if GEMM.blocks:
            block_scales = _block_scale_pointers(weight_scale_ptr, expert, weight_row, GEMM, TILE)
        else:
            weight_scales = weight_scale_pointers(weight_scale_ptr, expert, weight_row, GEMM)
            x_scale, weight_scale = tl.load(x_scales, exists, 0.0), tl.load(weight_scales)
    acc = tl.zeros((weight_row.shape[0], x_row.shape[0]), tl.float64 if EXACT else tl.float32)
    for step in tl.range(0, GEMM.k, TILE.block_k, num_stages=TILE.stages):
        for part in tl.static_range(0, BLOCK_K, PART):
            start = step + part
            part_weights = weights + tl.cast(start, tl.int64) * GEMM.k_stride
            if GEMM.k % TILE.block_k == 0:
                weight, x = tl.load(part_weights), tl.load(xs + start, exists[:, None], 0.0)
            else:
                within = k < GEMM.k - start
                weight = tl.load(part_weights, within, 0.0)
                x = tl.load(xs + start, exists[:, None] & within, 0.0)
            if EXACT:  # One long fp32 sum would be further off than cuBLAS's several short ones.
                acc = tl.dot(weight.to(tl.float64), x.to(tl.float64).T, acc, out_dtype=tl.float64)
            elif GEMM.blocks:
                block = tl.minimum(start, GEMM.k - 1) // SCALE_BLOCK
                x_scale = tl.load(x_scales + block, exists, 0.0)
                weight_scale = tl.load(block_scales[0] + block * GEMM.k_scale_stride)
                if len(block_scales) > 1:
                    gate_scale = tl.load(block_scales[1] + block * GEMM.k_scale_stride)
                    is_gate = weight_row[:, None] < GEMM.width
                    weight_scale = tl.where(is_gate, gate_scale, weight_scale)
                acc += tl.dot(weight, x.T) * (weight_scale * x_scale[None, :])
            elif x_scale_ptr is not None:
                # FP8 tensor cores keep about 14 bits of an accumulator. The factor stops Triton
                # from fusing the addition into the MMA, so it happens in fp32.
                acc += tl.dot(weight, x.T) * weight_scale[:, None]
            else:
                acc = tl.dot(weight, x.T, acc)
    if x_scale_ptr is not None and not GEMM.blocks:
        acc *= x_scale[None, :]
    return acc.to(tl.float32)


@triton.jit
def _with_bias(acc, bias_ptr, expert, weight_row, GEMM: tl.constexpr):
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + expert.to(tl.int64) * GEMM.weight_count + weight_row)
        acc += bias.to(tl.float32)[:, None]
    return acc


@triton.jit
def store(ptr, values, row, exists, column, WIDTH: tl.constexpr):
    pointers = ptr + row.to(tl.int64)[None, :] * WIDTH + column[:, None]
    tl.store(pointers, values, exists[None, :] & (column < WIDTH)[:, None])


@triton.jit
def store_projected(ptr, gate, up, row, exists, left, GEMM: tl.constexpr):
    """Store [columns, rows] of both, from the `left` one. A row is in the order of w1's rows."""
    COLUMNS: tl.constexpr = gate.shape[0]
    if GEMM.interleaved:
        both = tl.join(gate, up).permute((0, 2, 1)).reshape((2 * COLUMNS, row.shape[0]))
        store(ptr, both, row, exists, 2 * left + tl.arange(0, 2 * COLUMNS), 2 * GEMM.width)
    else:  # Gate and up values are like two rows of half the width.
        store(ptr, gate, 2 * row, exists, left + tl.arange(0, COLUMNS), GEMM.width)
        store(ptr, up, 2 * row + 1, exists, left + tl.arange(0, COLUMNS), GEMM.width)


@triton.jit(do_not_specialize=["slots"])
def moe_up(
    weight_ptr,
    weight_scale_ptr,
    x_ptr,
    x_scale_ptr,
    bias_ptr,
    hidden_ptr,
    projected_ptr,
    table_ptr,
    tokens_ptr,
    ids_ptr,
    map_ptr,
    positions_ptr,
    slots,
    GLOBAL: tl.constexpr,
    TOP_K: tl.constexpr,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
):
    """Gather, both projections and the activation. Given `ids_ptr`, it also does the routing."""
    COLUMNS: tl.constexpr = TILE.weight_rows // 2
    ACROSS: tl.constexpr = (GEMM.width + COLUMNS - 1) // COLUMNS
    gdc_wait(PDL)
    if ids_ptr is None:
        work = look_up(table_ptr, ACROSS, TILE)
    else:
        work, position, rows = _route_here(ids_ptr, map_ptr, slots, GLOBAL, GEMM, ACROSS, TILE.rows)
        tl.store(positions_ptr + tl.program_id(0) // ACROSS, position, work[2] == 0)
        tl.store(table_ptr + ROW_COUNT, rows, tl.program_id(0) == 0)
    wanted, expert, across, row, exists = work
    if wanted:
        left = across * COLUMNS
        if ids_ptr is not None:
            token = tl.arange(0, TILE.rows) // TOP_K
        elif tokens_ptr is not None:
            token = tl.load(tokens_ptr + row, exists, 0)
        else:
            token = row
        index = tl.arange(0, TILE.weight_rows)
        if GEMM.interleaved:
            weight_row = (2 * left + index) % (2 * GEMM.width)
        else:  # A thread holds rows that are eight apart. So gate and up rows take turns in eights.
            column = inside(left + index // 16 * 8 + index % 8, GEMM)
            weight_row = column + index // 8 % 2 * GEMM.width
        operands = x_ptr, x_scale_ptr, weight_ptr, weight_scale_ptr
        acc = gemm(operands, expert, weight_row, token, exists, GEMM, TILE)
        RUN: tl.constexpr = 1 if GEMM.interleaved else 8
        acc = _with_bias(acc, bias_ptr, expert, weight_row, GEMM).to(hidden_ptr.dtype.element_ty)
        acc = acc.reshape((COLUMNS // RUN, 2, RUN, row.shape[0])).permute((0, 2, 3, 1))
        gate, up = acc.reshape((COLUMNS, row.shape[0], 2)).split()
        if projected_ptr is not None:
            store_projected(projected_ptr, gate, up, row, exists, left, GEMM)
        columns = left + tl.arange(0, COLUMNS)
        store(hidden_ptr, hidden_values(gate, up, GEMM), row, exists, columns, GEMM.width)


@triton.jit(do_not_specialize=["slots"])
def moe_down(
    weight_ptr,
    weight_scale_ptr,
    hidden_ptr,
    hidden_scale_ptr,
    bias_ptr,
    out_ptr,
    table_ptr,
    ids_ptr,
    map_ptr,
    slots,
    GLOBAL: tl.constexpr,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
):
    """Must follow another grouped GEMM, since it reads the routing before it waits.

    That is safe because the other lets it start only once all earlier kernels are complete.
    """
    ACROSS: tl.constexpr = (GEMM.width + TILE.weight_rows - 1) // TILE.weight_rows
    if ids_ptr is None:
        work = look_up(table_ptr, ACROSS, TILE)
    else:
        work = _route_here(ids_ptr, map_ptr, slots, GLOBAL, GEMM, ACROSS, TILE.rows)[0]
    wanted, expert, across, row, exists = work
    column = across * TILE.weight_rows + tl.arange(0, TILE.weight_rows)
    weight_row = inside(column, GEMM)
    if PDL and TILE.early:
        if wanted:
            LINE: tl.constexpr = 1024 // weight_ptr.dtype.element_ty.primitive_bitwidth
            k = tl.minimum(tl.arange(0, 2) * LINE, GEMM.k - 1)
            starts = _rows_of(weight_ptr, expert, weight_row, GEMM)
            prefetch_lines(starts + k.to(tl.int64)[None, :] * GEMM.k_stride)
    gdc_wait(PDL)
    if wanted:
        operands = hidden_ptr, hidden_scale_ptr, weight_ptr, weight_scale_ptr
        acc = gemm(operands, expert, weight_row, row, exists, GEMM, TILE)
        acc = _with_bias(acc, bias_ptr, expert, weight_row, GEMM)
        store(out_ptr, acc, row, exists, column, GEMM.width)
