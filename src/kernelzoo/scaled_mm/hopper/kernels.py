"""Persistent kernels of the FP8 linear layers on sm_90, for more tokens than decoding has.

They have the tiles and the epilogues of the experts' FP8 GEMMs. But no row has to be gathered, so
one producer thread loads a `tma_pipeline`, and the two CTAs of a cluster can multicast the weights.
A stage holds 128 of K for the tokens, and for two halves of the weights: gate and up rows, or else
two ranges of rows.
"""

from ...moe.formulas import SCALE_BLOCK, weight_scale_pointers
from ...moe.hopper.epilogues import activate, store_rows
from ...moe.hopper.producer import ONE_EACH
from ...runtime.gluon import gl, jit
from ...runtime.hopper.gemm_pipeline import WARPGROUP_ROWS, advance
from ...runtime.hopper.layouts import accumulator_layout
from ...runtime.hopper.tma_pipeline import (
    acquire,
    cluster_sync,
    has_turn,
    load_box,
    mma_columns,
    new_accumulators,
    new_pipeline,
    prefetch_descriptors,
    thread_index,
    wait_for_consumers,
    wait_until_full,
)
from ...runtime.pdl import gdc_wait
from ...runtime.rows import grouped_order
from ..formulas import in_fp32


@jit
def _grid(rows, GEMM: gl.constexpr, TILE: gl.constexpr):
    """Return the tiles along the tokens and the weights. Those of a cluster count as one."""
    return gl.cdiv(rows, TILE.rows * TILE.cluster), gl.cdiv(GEMM.weight_count, TILE.weight_rows)


@jit
def _own_tiles(rows, GEMM: gl.constexpr, TILE: gl.constexpr):
    """Return the start, end and step of this CTA's tiles."""
    down, across = _grid(rows, GEMM, TILE)
    return gl.program_id(0) // TILE.cluster, down * across, gl.num_programs(0) // TILE.cluster


@jit
def _corner(tile, rows, GEMM: gl.constexpr, TILE: gl.constexpr):
    """Return a tile's first token, and the first row of each half in its own weight.

    TMA is slow to fill rows past the end, so the last tiles move back. Some tokens' results are
    then written twice, with the same bits.
    """
    HALF: gl.constexpr = TILE.weight_rows // 2
    down, across = _grid(rows, GEMM, TILE)
    row, column = grouped_order(tile, down, across, TILE.group_m)
    token = (TILE.cluster * row + gl.program_id(0) % TILE.cluster) * TILE.rows
    token = gl.maximum(gl.minimum(token, rows - TILE.rows), 0)
    if GEMM.stacked:
        return token, (column * HALF, column * HALF)
    else:
        return token, (2 * column * HALF, (2 * column + 1) * HALF)


@jit
def _produce(pipeline, rows, KERNEL: gl.constexpr, GEMM, TILE, PDL):
    start, count, stride = _own_tiles(rows, GEMM, TILE)
    cluster_sync(TILE)
    if thread_index() % 128 == 0:
        prefetch_descriptors(KERNEL, 3 if GEMM.stacked else 2)
        gdc_wait(PDL, LAUNCH_DEPENDENTS=False)
        position = gl.to_tensor(0), gl.to_tensor(0)
        for tile in range(start, count, stride):
            token, starts = _corner(tile, rows, GEMM, TILE)
            for step in range((GEMM.k + SCALE_BLOCK - 1) // SCALE_BLOCK):
                address, full = acquire(pipeline, position, TILE)
                k = step * SCALE_BLOCK
                if has_turn(step, TILE):
                    for half in gl.static_range(2):
                        box = address + (TILE.rows + half * TILE.weight_rows // 2) * SCALE_BLOCK
                        load_box(
                            KERNEL,
                            1 + half if GEMM.stacked else 1,
                            starts[half],
                            k,
                            box,
                            full,
                            TILE.cluster,
                        )
                load_box(KERNEL, 0, token, k, address, full)
                position = advance(position[0], position[1], TILE.stages)
        wait_for_consumers(pipeline, position, TILE)


@jit
def _scale_pointers(scales, token, starts, rows, GEMM: gl.constexpr, TILE: gl.constexpr):
    """Point to the first scales of a warp group's tokens, and of each half of the weights."""
    HALF: gl.constexpr = TILE.weight_rows // 2
    token += gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, accumulator_layout(HALF, 8)))
    pointers = (scales[0] + gl.minimum(token, rows - 1).to(gl.int64) * GEMM.x_scale_stride,)
    for half in gl.static_range(2):
        row = starts[half]
        if not GEMM.blocks and GEMM.row_scale_stride != 0:
            row += gl.arange(0, HALF, ONE_EACH)
        row = gl.minimum(row, GEMM.width - 1)
        pointers += (weight_scale_pointers(scales[1 + half], gl.to_tensor(0), row, GEMM),)
    return pointers


@jit
def _load_scales(pointers, step):
    return gl.load(pointers[0] + step), gl.load(pointers[1] + step), gl.load(pointers[2] + step)


@jit
def _promoted(total, partial, scale):
    """As PTX, since LLVM would put this off until after the next GEMM, and run out of registers."""
    FMA: gl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
    return gl.inline_asm_elementwise(FMA, "=f,f,f,f", [partial, scale, total], gl.float32, False, 1)


@jit
def _multiply(pipeline, position, pointers, GEMM, TILE, WARPGROUP: gl.constexpr):
    """Return the GEMMs with both halves of the weights, with their scales applied.

    Each K step has accumulators of its own, which are scaled and added in fp32 while the other warp
    group has the tensor cores. Scales are loaded a step ahead, and widened only once they are due.
    """
    HALF: gl.constexpr = TILE.weight_rows // 2
    STEPS: gl.constexpr = (GEMM.k + SCALE_BLOCK - 1) // SCALE_BLOCK
    loaded = _load_scales(pointers, 0)
    partial = new_accumulators(HALF, HALF, 8)
    totals = partial + partial
    for step in range(STEPS):
        if GEMM.blocks:
            scales = loaded[0] * in_fp32(loaded[1]), loaded[0] * in_fp32(loaded[2])
            loaded = _load_scales(pointers, gl.minimum(step + 1, STEPS - 1))
        else:
            scales = loaded[0], loaded[0]
        wait_until_full(pipeline, position, TILE)
        stage, position = position[0], advance(position[0], position[1], TILE.stages)
        added = ()
        for half in gl.static_range(2):
            partial = mma_columns(partial, pipeline, stage, half * HALF, TILE, WARPGROUP)
            added += (_promoted(totals[half], partial[0], scales[half][:, None]),)
        totals = added
    if not GEMM.blocks:
        scaled = ()
        for half in gl.static_range(2):
            scale = in_fp32(loaded[1 + half])
            if GEMM.row_scale_stride != 0:
                scale = gl.convert_layout(scale, gl.SliceLayout(0, totals[0].type.layout))[None, :]
            scaled += (totals[half] * scale,)
        totals = scaled
    return totals, position


@jit
def _consume(arguments, epilogue: gl.constexpr, DTYPE, GEMM, TILE, PDL, WARPGROUP: gl.constexpr):
    pipeline, rows, scales, outputs = arguments
    start, count, stride = _own_tiles(rows, GEMM, TILE)
    cluster_sync(TILE)
    gdc_wait(PDL, LAUNCH_DEPENDENTS=False)
    position = gl.to_tensor(0), gl.to_tensor(0)
    for tile in range(start, count, stride):
        token, starts = _corner(tile, rows, GEMM, TILE)
        token += WARPGROUP * WARPGROUP_ROWS
        pointers = _scale_pointers(scales, token, starts, rows, GEMM, TILE)
        totals, position = _multiply(pipeline, position, pointers, GEMM, TILE, WARPGROUP)
        epilogue(
            totals, outputs, (gl.to_tensor(0), token, rows - token, starts[0]), DTYPE, GEMM, TILE
        )


@jit
def _run(
    KERNEL: gl.constexpr, rows, scales, outputs, epilogue: gl.constexpr, DTYPE, GEMM, TILE, PDL
):
    """The `pipeline` reaches the descriptors by the name of the KERNEL."""
    pipeline = new_pipeline(TILE)
    arguments = pipeline, rows, scales, outputs
    gl.warp_specialize(
        [
            (_produce, (pipeline, rows, KERNEL, GEMM, TILE, PDL)),
            (_consume, (arguments, epilogue, DTYPE, GEMM, TILE, PDL, 0)),
            (_consume, (arguments, epilogue, DTYPE, GEMM, TILE, PDL, 1)),
        ],
        [4, 4],
        [240, 240],
    )


@jit(do_not_specialize=["rows"])
def fp8_linear_persistent(
    x_desc,
    weight_desc,
    x_scale_ptr,
    scale_ptr,
    bias_ptr,
    out_ptr,
    rows,
    DTYPE: gl.constexpr,
    GEMM: gl.constexpr,
    TILE: gl.constexpr,
    PDL: gl.constexpr,
):
    scales, outputs = (x_scale_ptr, scale_ptr, scale_ptr), (out_ptr, bias_ptr)
    _run("fp8_linear_persistent", rows, scales, outputs, store_rows, DTYPE, GEMM, TILE, PDL)


@jit(do_not_specialize=["rows"])
def fp8_gated_persistent(
    x_desc,
    gate_desc,
    up_desc,
    x_scale_ptr,
    gate_scale_ptr,
    up_scale_ptr,
    hidden_ptr,
    hidden_scale_ptr,
    rows,
    DTYPE: gl.constexpr,
    GEMM: gl.constexpr,
    TILE: gl.constexpr,
    PDL: gl.constexpr,
):
    """Both projections and the activation. Given `hidden_scale_ptr`, it quantises the results."""
    scales = x_scale_ptr, gate_scale_ptr, up_scale_ptr
    outputs = None, hidden_ptr, hidden_scale_ptr, None
    _run("fp8_gated_persistent", rows, scales, outputs, activate, DTYPE, GEMM, TILE, PDL)
