"""Device functions for the table of tiles, shared by Triton and Gluon kernels.

A slot is one token's choice of one expert. Routing gives a row to each slot that has a local
expert, with each expert's rows side by side, and cuts those rows into tiles. A TILE has `rows`
rows, but an expert's last tile may take `spare` more.

Up to GROUP_M tiles of one expert form a band. Work runs down a band before it moves to the next
columns, so that the programs in flight share their operands in L2.

The int32 table has a header, and then an entry for each tile: the expert, the band's first row and
number of rows, and the tile's place in the band. The header counts the rows and tiles, and holds
the two counters from which persistent kernels schedule their tiles.

A backward pass also has the int32 `bounds`: a counter for each weight's gradient, a zero, and then
where each expert's rows end.
"""

import triton
import triton.language as tl

ROW_COUNT = tl.constexpr(0)
TILE_COUNT = tl.constexpr(1)
UP_TILE_COUNTER = tl.constexpr(2)
DOWN_TILE_COUNTER = tl.constexpr(3)
HEADER = tl.constexpr(4)
ENTRY = tl.constexpr(4)
BOUNDS_HEADER = tl.constexpr(3)
GROUP_M = tl.constexpr(16)
SCALE_BLOCK = tl.constexpr(128)


@triton.jit
def load_cg(pointers):
    """Load past L1, which is not known to be fresh before `gdc_wait`."""
    return tl.load(pointers, cache_modifier=".cg")


@triton.jit
def local_experts(ids_ptr, map_ptr, slot, slots, GLOBAL: tl.constexpr, EXPERTS: tl.constexpr):
    """Return each slot's local expert, or -1."""
    ids = tl.load(ids_ptr + slot, slot < slots, -1, cache_modifier=".cg")
    if map_ptr is not None:
        ids = tl.load(map_ptr + ids, (ids >= 0) & (ids < GLOBAL), -1, cache_modifier=".cg")
    return tl.where((ids >= 0) & (ids < EXPERTS), ids, -1).to(tl.int32)


@triton.jit
def write_header(table_ptr, rows, tiles):
    field = tl.arange(0, HEADER)
    tl.store(table_ptr + field, tl.where(field == ROW_COUNT, rows, (field == TILE_COUNT) * tiles))


@triton.jit
def write_bounds(bounds_ptr, counts):
    field = tl.arange(0, counts.shape[0])
    tl.store(bounds_ptr + field, 0, field < BOUNDS_HEADER)
    tl.store(bounds_ptr + BOUNDS_HEADER + field, tl.cumsum(counts))


@triton.jit
def rows_of_expert(bounds_ptr, expert, exists):
    """Return where they start and end."""
    end_ptr = bounds_ptr + BOUNDS_HEADER + expert
    return tl.load(end_ptr - 1, exists, 0), tl.load(end_ptr, exists, 0)


@triton.jit
def weight_tile(tile, GEMM: tl.constexpr, TILE: tl.constexpr):
    """Return the expert of a `WeightGemm`'s tile, and its first column of each operand."""
    DOWN: tl.constexpr = (GEMM.gathered + TILE.gathered - 1) // TILE.gathered
    ACROSS: tl.constexpr = (GEMM.dense + TILE.dense - 1) // TILE.dense
    return tile // (DOWN * ACROSS), tile % DOWN * TILE.gathered, tile // DOWN % ACROSS * TILE.dense


@triton.jit
def tiles_for(count, TILE: tl.constexpr):
    tiles = (count + (TILE.rows - TILE.spare - 1)) // TILE.rows
    return tl.maximum(tiles, tl.minimum(count, 1))


@triton.jit
def _taken(left, MOST: tl.constexpr, TILE: tl.constexpr):
    """Return how many of the rows that are left go to a tile or a band."""
    return tl.where(left > MOST + TILE.spare, MOST, left)


@triton.jit
def write_entries(table_ptr, first_tile, tile, expert, first_row, count, mask, TILE: tl.constexpr):
    """Enter an expert's `tile`, given where its tiles and its `count` rows start."""
    above = tile // GROUP_M * (GROUP_M * TILE.rows)
    entry = table_ptr + HEADER + ENTRY * (first_tile + tile)
    tl.store(entry, expert, mask)
    tl.store(entry + 1, first_row + above, mask)
    tl.store(entry + 2, _taken(count - above, GROUP_M * TILE.rows, TILE), mask)
    tl.store(entry + 3, tile % GROUP_M, mask)


@triton.jit
def locate(table_ptr, work, tiles, ACROSS: tl.constexpr, TILE: tl.constexpr):
    """Return the expert, first row, number of rows and column tile of a piece of work.

    Past the last of the `tiles` there are no rows.
    """
    exists = work // ACROSS < tiles
    entry = table_ptr + HEADER + ENTRY * (work // ACROSS)
    expert = tl.load(entry, exists, 0, cache_modifier=".cg")
    first = tl.load(entry + 1, exists, 0, cache_modifier=".cg")
    count = tl.load(entry + 2, exists, 0, cache_modifier=".cg")
    within = tl.load(entry + 3, exists, 0, cache_modifier=".cg") * ACROSS + work % ACROSS
    height = tl.maximum(tiles_for(count, TILE), 1)
    above = within % height * TILE.rows
    return expert, first + above, _taken(count - above, TILE.rows, TILE), within // height


@triton.jit
def weight_scale_pointers(ptr, expert, row, GEMM: tl.constexpr):
    """Point to the scales of these rows of an expert's weights, at the start of K."""
    if GEMM.blocks:
        row = row // SCALE_BLOCK
    return (
        ptr
        + expert.to(tl.int64) * GEMM.expert_scale_stride
        + row.to(tl.int64) * GEMM.row_scale_stride
    )
