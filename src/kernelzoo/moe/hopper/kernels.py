"""The experts' grouped GEMMs on sm_90. `moe.formulas` explains rows and the table.

A CTA stays on its SM, and takes tiles from an atomic counter until none is left. That balances the
load, since an expert's last tile is quicker than the rest. It splits into one `producer` warp group
and two `consumer` warp groups.

These are at most 1.5% faster: both projections in one launch; the weighted sum inside the down
projection; a static schedule; narrower tiles; TMA for rows that need no gather; prefetching the
down weights; L2 eviction priorities; discarding rows once they are summed. So is serving half of
the weights from L2, which bounds what cluster multicast could gain. Prefetching the inputs of
the backward epilogue into L2 is slower.
"""

from ...runtime.gluon import barrier, gl, hopper, jit, reshaped
from ...runtime.hopper.gemm_pipeline import WARPGROUP_ROWS, new_barriers, new_buffers
from ...runtime.pdl import gdc_wait
from ..formulas import TILE_COUNT, load_cg
from .consumer import consume
from .epilogues import activate, differentiate, store_rows
from .producer import find_work, load_weights, produce


@jit
def _project(
    matrix, scales, x_ptr, outputs, table_ptr, epilogue: gl.constexpr, DTYPE, GEMM, TILE, PDL
):
    desc, weight_ptr = matrix
    BLOCK_K: gl.constexpr = desc.block_shape[0 if GEMM.transposed else 1]
    STAGES: gl.constexpr = TILE.stages
    halves = new_buffers(desc, 2 * STAGES)
    weights = desc, halves, weight_ptr
    COLUMNS: gl.constexpr = TILE.weight_rows
    if GEMM.transposed:
        wholes = reshaped(halves, [STAGES, BLOCK_K, COLUMNS])
    else:
        wholes = reshaped(halves, [STAGES, COLUMNS, BLOCK_K])
    pipeline = (
        gl.allocate_shared_memory(desc.dtype, [2 * STAGES, WARPGROUP_ROWS, BLOCK_K], desc.layout),
        wholes,
        new_barriers(STAGES, 1 + 4 * 32),  # TMA's arrival, and each producer thread's.
        new_barriers(STAGES, 2),
    )
    if TILE.spare > 0:
        spares = gl.allocate_shared_memory(desc.dtype, [STAGES, TILE.spare, BLOCK_K], desc.layout)
    else:
        spares: gl.constexpr = None
    work_slot = gl.allocate_shared_memory(gl.int32, [4], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    published, consumed = new_barriers(1, 1), new_barriers(1, 2)
    # No barrier may go unused. Triton would give its memory to the epilogue, and when the GPU
    # switches to another process, it writes every barrier's state back there.
    if TILE.staggered:
        scheduler = work_slot, published, consumed, new_barriers(1, 1)
    else:
        scheduler = work_slot, published, consumed, published
    hopper.fence_async_shared()
    barrier()
    # The down projection may read all but the hidden values early, as `kernels.moe_down` explains.
    STEPS: gl.constexpr = (GEMM.k + BLOCK_K - 1) // BLOCK_K
    AHEAD: gl.constexpr = 0 if GEMM.activation != "" else min(STAGES, STEPS)
    if AHEAD > 0:
        work = find_work(table_ptr, gl.program_id(0), load_cg(table_ptr + TILE_COUNT), GEMM, TILE)
        for step in range(AHEAD):
            load_weights(weights, pipeline, work, step, step, work[2] > 0, GEMM, TILE)
    gdc_wait(PDL)
    # The three kinds of thread share 504 registers. A gather keeps an address for each row.
    PRODUCER_REGISTERS: gl.constexpr = 56 if GEMM.activation != "" else 40
    consumer = halves, pipeline, spares, scheduler, scales, outputs
    producer = weights, pipeline, spares, scheduler, x_ptr, scales[2], table_ptr
    gl.warp_specialize(
        [
            (consume, (consumer, epilogue, DTYPE, GEMM, TILE, 0)),
            (consume, (consumer, epilogue, DTYPE, GEMM, TILE, 1)),
            (produce, (producer, AHEAD, GEMM, TILE)),
        ],
        [4, 4],
        [(504 - PRODUCER_REGISTERS) // 2, PRODUCER_REGISTERS],
    )


@jit(do_not_specialize_on_alignment=["weight_scale_ptr", "x_scale_ptr", "hidden_scale_ptr"])
def moe_up_persistent(
    weight_desc,
    weight_ptr,
    weight_scale_ptr,
    x_ptr,
    x_scale_ptr,
    bias_ptr,
    hidden_ptr,
    projected_ptr,
    table_ptr,
    tokens_ptr,
    hidden_scale_ptr,
    DTYPE: gl.constexpr,
    GEMM: gl.constexpr,
    TILE: gl.constexpr,
    PDL: gl.constexpr,
):
    """Gather, both projections and the activation. Given `hidden_scale_ptr`, it quantises too."""
    matrix, scales = (weight_desc, weight_ptr), (x_scale_ptr, weight_scale_ptr, tokens_ptr)
    outputs = projected_ptr, hidden_ptr, hidden_scale_ptr, bias_ptr
    _project(matrix, scales, x_ptr, outputs, table_ptr, activate, DTYPE, GEMM, TILE, PDL)


@jit(do_not_specialize_on_alignment=["weight_scale_ptr", "hidden_scale_ptr"])
def moe_down_persistent(
    weight_desc,
    weight_ptr,
    weight_scale_ptr,
    hidden_ptr,
    hidden_scale_ptr,
    bias_ptr,
    out_ptr,
    table_ptr,
    GEMM: gl.constexpr,
    TILE: gl.constexpr,
    PDL: gl.constexpr,
):
    DTYPE: gl.constexpr = out_ptr.dtype.element_ty
    scales, outputs = (hidden_scale_ptr, weight_scale_ptr, None), (out_ptr, bias_ptr)
    matrix = weight_desc, weight_ptr
    _project(matrix, scales, hidden_ptr, outputs, table_ptr, store_rows, DTYPE, GEMM, TILE, PDL)


@jit
def moe_hidden_gradient_persistent(
    weight_desc,
    weight_ptr,
    grad_ptr,
    projected_ptr,
    row_weights_ptr,
    grad_projected_ptr,
    weighted_ptr,
    terms_ptr,
    table_ptr,
    tokens_ptr,
    GEMM: gl.constexpr,
    TILE: gl.constexpr,
    PDL: gl.constexpr,
):
    """Gather the result's gradient, multiply it by w2, and store all of `gating_gradients`."""
    DTYPE: gl.constexpr = grad_ptr.dtype.element_ty
    matrix, scales = (weight_desc, weight_ptr), (None, None, tokens_ptr)
    outputs = projected_ptr, row_weights_ptr, grad_projected_ptr, weighted_ptr, terms_ptr
    _project(matrix, scales, grad_ptr, outputs, table_ptr, differentiate, DTYPE, GEMM, TILE, PDL)
