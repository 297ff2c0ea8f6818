"""Kernels that give slots their rows, and add the rows up again. `formulas` explains the terms.

An expert's rows are in the order that atomics happened to give, on which no row's result depends.
But the weights' gradients are sums over rows. For those, `bitmaps_ptr` puts rows in slot order.
"""

import triton
import triton.language as tl

from ..runtime.pdl import gdc_wait
from .formulas import load_cg, local_experts, tiles_for, write_bounds, write_entries, write_header

SPARE_ROWS = tl.constexpr(4)
"""After a row of counts for each block, `moe_route` needs this many more for each."""


@triton.jit
def _count_bits(words):
    words = words.to(tl.uint32, bitcast=True)
    words -= (words >> 1) & 0x55555555
    words = (words & 0x33333333) + ((words >> 2) & 0x33333333)
    return ((((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _ranks(counts_ptr, bitmaps_ptr, expert, BINS: tl.constexpr):
    """Number each expert's slots, and leave how many it has in `counts_ptr`.

    In slot order, each slot sets its bit in its expert's bitmap, and counts the bits before it.
    """
    WORDS: tl.constexpr = expert.shape[0] // 32
    tl.store(counts_ptr + tl.arange(0, BINS), 0)
    if bitmaps_ptr is not None:
        bitmaps_ptr += tl.program_id(0).to(tl.int64) * (BINS * WORDS)
        tl.store(bitmaps_ptr + tl.arange(0, BINS * WORDS), 0)
    tl.debug_barrier()
    rank = tl.atomic_add(counts_ptr + expert, 1, expert >= 0, sem="relaxed")
    if bitmaps_ptr is not None:
        slot, word = tl.arange(0, 32 * WORDS), tl.arange(0, WORDS)[None, :]
        bitmap, own, bit = bitmaps_ptr + tl.maximum(expert, 0) * WORDS, slot // 32, 1 << slot % 32
        tl.atomic_or(bitmap + own, bit, expert >= 0, sem="relaxed")
        tl.debug_barrier()
        earlier = tl.where(
            word == own[:, None], bit[:, None] - 1, tl.where(word < own[:, None], -1, 0)
        )
        rank = tl.sum(_count_bits(load_cg(bitmap[:, None] + word) & earlier), 1)
    return rank


@triton.jit(do_not_specialize=["slots"])
def moe_count(
    ids_ptr,
    map_ptr,
    counts_ptr,
    positions_ptr,
    bitmaps_ptr,
    slots,
    GLOBAL: tl.constexpr,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Count each block of slots by expert. Their ranks in the block wait in `positions_ptr`."""
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gdc_wait(PDL)
    expert = local_experts(ids_ptr, map_ptr, slot, slots, GLOBAL, EXPERTS)
    rank = _ranks(counts_ptr + tl.program_id(0) * BINS, bitmaps_ptr, expert, BINS)
    tl.store(positions_ptr + slot, tl.where(expert >= 0, rank, 0), slot < slots)


@triton.jit
def _sum_counts(counts_ptr, BINS: tl.constexpr):
    """Return each expert's count in all blocks, and in those before this program's."""
    AT_ONCE: tl.constexpr = max(1, min(32, 4096 // BINS))
    total = tl.zeros((AT_ONCE, BINS), tl.int32)
    before = tl.zeros_like(total)
    for start in range(0, tl.num_programs(0), AT_ONCE):
        block = start + tl.arange(0, AT_ONCE)[:, None]
        index = block * BINS + tl.arange(0, BINS)[None, :]
        counts = tl.load(counts_ptr + index, block < tl.num_programs(0), 0)
        total += counts
        before += tl.where(block < tl.program_id(0), counts, 0)
    return tl.sum(total, 0), tl.sum(before, 0)


@triton.jit
def _pick(values, index, spare_ptr):
    """Return `values[index]`. Triton gathers by shuffles, too many of them for many values."""
    if values.shape[0] > 256:
        tl.store(spare_ptr + tl.arange(0, values.shape[0]), values)
        tl.debug_barrier()
        return load_cg(spare_ptr + index)
    else:
        # Given only one axis, every warp would do all of the work.
        WARPS: tl.constexpr = min(8, index.shape[0] // 32)
        copies = values[None, :].broadcast_to((WARPS, values.shape[0]))
        picked = tl.gather(copies, index.reshape((WARPS, index.shape[0] // WARPS)), 1)
        return picked.reshape(index.shape)


@triton.jit(do_not_specialize=["slots"])
def moe_route(
    ids_ptr,
    map_ptr,
    counts_ptr,
    positions_ptr,
    bitmaps_ptr,
    tokens_ptr,
    table_ptr,
    weights_ptr,
    row_weights_ptr,
    bounds_ptr,
    slots,
    GLOBAL: tl.constexpr,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
    COUNTED: tl.constexpr,
    PDL: tl.constexpr,
):
    """Write each slot's row (or -1), each row's token, and the table. One block counts itself.

    For a backward pass, also write each row's router weight and the bounds.
    """
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gdc_wait(PDL)
    expert = local_experts(ids_ptr, map_ptr, slot, slots, GLOBAL, EXPERTS)
    spare_ptr = counts_ptr + (tl.num_programs(0) + SPARE_ROWS * tl.program_id(0)) * BINS
    routed, place = expert >= 0, tl.maximum(expert, 0)
    if COUNTED:
        rank = tl.load(positions_ptr + slot, slot < slots, 0)
        counts, before = _sum_counts(counts_ptr, BINS)
        rank += _pick(before, place, spare_ptr)
    else:
        rank = _ranks(counts_ptr, bitmaps_ptr, expert, BINS)
        tl.debug_barrier()
        counts = load_cg(counts_ptr + tl.arange(0, BINS))
    tiles = tiles_for(counts, TILE)
    first_row = _pick(tl.cumsum(counts) - counts, place, spare_ptr + BINS)
    first_tile = _pick(tl.cumsum(tiles) - tiles, place, spare_ptr + 2 * BINS)
    count = _pick(counts, place, spare_ptr + 3 * BINS)
    tl.store(positions_ptr + slot, tl.where(routed, first_row + rank, -1), slot < slots)
    tl.store(tokens_ptr + first_row + rank, slot // TOP_K, routed)
    if bounds_ptr is not None:
        tl.store(row_weights_ptr + first_row + rank, tl.load(weights_ptr + slot, routed), routed)
        if tl.program_id(0) == 0:
            write_bounds(bounds_ptr, counts)
    tile = rank // TILE.rows
    leads = routed & (rank % TILE.rows == 0) & (tile < tiles_for(count, TILE))
    write_entries(table_ptr, first_tile, tile, expert, first_row, count, leads, TILE)
    if tl.program_id(0) == 0:
        write_header(table_ptr, tl.sum(counts), tl.sum(tiles))


@triton.jit(do_not_specialize=["capacity"])
def moe_route_batches(
    counts_ptr,
    table_ptr,
    capacity,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
):
    """Write the table for rows that are already batched, `capacity` apart. A program an expert."""
    expert, each = tl.program_id(0), tl.arange(0, BINS)
    gdc_wait(PDL)
    counts = tl.load(counts_ptr + each, each < tl.num_programs(0), 0)
    counts = tl.minimum(tl.maximum(counts, 0), capacity)
    tiles = tiles_for(counts, TILE)
    first_tile = tl.sum(tl.where(each < expert, tiles, 0))
    count = tl.sum(tl.where(each == expert, counts, 0))
    for start in range(0, tiles_for(count, TILE), BLOCK):
        tile = start + tl.arange(0, BLOCK)
        exists = tile < tiles_for(count, TILE)
        write_entries(table_ptr, first_tile, tile, expert, expert * capacity, count, exists, TILE)
    if expert == 0:
        write_header(table_ptr, tl.sum(counts), tl.sum(tiles))


@triton.jit
def _choices(positions_ptr, weights_ptr, token, start, TOP_K: tl.constexpr, SLOTS: tl.constexpr):
    """Return the rows and weights of SLOTS of a token's slots. One without a row weighs zero."""
    choice = start + tl.arange(0, SLOTS)[:, None]
    slot, exists = token * TOP_K + choice, choice < TOP_K
    row = tl.load(positions_ptr + slot, exists, -1, cache_modifier=".cg").to(tl.int64)
    if weights_ptr is None:
        weight = 1.0
    else:
        weight = tl.load(weights_ptr + slot, exists, cache_modifier=".cg").to(tl.float32)
    return row, tl.where(row >= 0, weight, 0.0)


@triton.jit
def _weighted_sum(rows_ptr, choices, column, WIDTH: tl.constexpr):
    row, weight = choices
    mask = (row >= 0) & (column < WIDTH)[None, :]
    # So that they do not push out of L2 the rows that are still to be read.
    values = tl.load(rows_ptr + row * WIDTH + column, mask, 0.0, eviction_policy="evict_first")
    return tl.sum(values.to(tl.float32) * weight, 0)


@triton.jit
def moe_combine(
    rows_ptr,
    positions_ptr,
    weights_ptr,
    out_ptr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
    PDL: tl.constexpr,
):
    """Add up each token's rows. If EARLY, it follows a down projection, which writes no more."""
    ACROSS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // ACROSS).to(tl.int64)
    column = tl.program_id(0) % ACROSS * BLOCK + tl.arange(0, BLOCK)
    gdc_wait(PDL and not EARLY)
    choices = _choices(positions_ptr, weights_ptr, token, 0, TOP_K, SLOTS)
    gdc_wait(PDL and EARLY)
    total = _weighted_sum(rows_ptr, choices, column, WIDTH)
    for start in range(SLOTS, TOP_K, SLOTS):
        more = _choices(positions_ptr, weights_ptr, token, start, TOP_K, SLOTS)
        total += _weighted_sum(rows_ptr, more, column, WIDTH)
    tl.store(out_ptr + token * WIDTH + column, total, column < WIDTH)
