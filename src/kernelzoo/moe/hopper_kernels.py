"""The experts' projections on sm_90, in Gluon. `formulas` explains rows and the table.

A program stays on its multiprocessor, and draws tickets for tiles until none is left. It forks into
the warps of `hopper_feed` and those of `hopper_groups`.
"""

from ..runtime.gluon import barrier, gl, hopper, jit, reshaped
from ..runtime.overlap import await_inputs
from ..runtime.pipeline import GROUP_ROWS, new_barriers, new_buffers
from .formulas import TILE_COUNT, fresh
from .hopper_feed import feed, find, load_weights
from .hopper_groups import multiply_tiles


@jit
def _project(matrix, scales, x_ptr, outputs, table_ptr, DTYPE, PRODUCT, TILE, OVERLAP):
    desc, weight_ptr = matrix
    STEP: gl.constexpr = desc.block_shape[1]
    STAGES: gl.constexpr = TILE.stages
    halves = new_buffers(desc, 2 * STAGES)
    weights = desc, halves, weight_ptr
    ring = (
        gl.allocate_shared_memory(desc.dtype, [2 * STAGES, GROUP_ROWS, STEP], desc.layout),
        reshaped(halves, [STAGES, 2 * desc.block_shape[0], STEP]),
        new_barriers(STAGES, 1 + 4 * 32),  # TMA's arrival, and each feeding thread's.
        new_barriers(STAGES, 2),
    )
    if TILE.spare > 0:
        spares = gl.allocate_shared_memory(desc.dtype, [STAGES, TILE.spare, STEP], desc.layout)
    else:
        spares: gl.constexpr = None  # type: ignore[no-redef]
    letter = gl.allocate_shared_memory(gl.int32, [4], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    posted, taken = new_barriers(1, 1), new_barriers(1, 2)
    # No barrier may go unused. Triton would give its memory to the epilogue, and when the GPU
    # switches to another process, it writes every barrier's state back there.
    if TILE.staggered:
        mail = letter, posted, taken, new_barriers(1, 1)
    else:
        mail = letter, posted, taken, posted
    hopper.fence_async_shared()
    barrier()
    # The down projection may read all but the hidden values early, as `kernels.moe_down` explains.
    STEPS: gl.constexpr = (PRODUCT.depth + STEP - 1) // STEP
    AHEAD: gl.constexpr = 0 if PRODUCT.activation != "" else min(STAGES, STEPS)
    if AHEAD > 0:
        work = find(table_ptr, gl.program_id(0), fresh(table_ptr + TILE_COUNT), PRODUCT, TILE)
        for step in range(AHEAD):
            load_weights(weights, ring, work, step, step, work[2] > 0, PRODUCT, TILE)
    await_inputs(OVERLAP)
    # The three kinds of thread share 504 registers. A gather keeps an address for each row.
    FEEDING: gl.constexpr = 56 if PRODUCT.activation != "" else 40
    gl.warp_specialize(
        [
            (
                multiply_tiles,
                (halves, ring, spares, mail, scales, outputs, DTYPE, PRODUCT, TILE, 0),
            ),
            (
                multiply_tiles,
                (halves, ring, spares, mail, scales, outputs, DTYPE, PRODUCT, TILE, 1),
            ),
            (
                feed,
                (weights, ring, spares, mail, x_ptr, scales[2], table_ptr, AHEAD, PRODUCT, TILE),
            ),
        ],
        [4, 4],
        [(504 - FEEDING) // 2, FEEDING],
    )


@jit(do_not_specialize_on_alignment=["weight_scale_ptr", "x_scale_ptr", "hidden_scale_ptr"])
def moe_up_persistent(
    weight_desc,
    weight_ptr,
    weight_scale_ptr,
    x_ptr,
    x_scale_ptr,
    hidden_ptr,
    table_ptr,
    tokens_ptr,
    hidden_scale_ptr,
    DTYPE: gl.constexpr,
    PRODUCT: gl.constexpr,
    TILE: gl.constexpr,
    OVERLAP: gl.constexpr,
):
    """Gather, both projections and the activation. Given `hidden_scale_ptr`, it quantises too."""
    scales, outputs = (x_scale_ptr, weight_scale_ptr, tokens_ptr), (hidden_ptr, hidden_scale_ptr)
    matrix = weight_desc, weight_ptr
    _project(matrix, scales, x_ptr, outputs, table_ptr, DTYPE, PRODUCT, TILE, OVERLAP)


@jit(do_not_specialize_on_alignment=["weight_scale_ptr", "hidden_scale_ptr"])
def moe_down_persistent(
    weight_desc,
    weight_ptr,
    weight_scale_ptr,
    hidden_ptr,
    hidden_scale_ptr,
    out_ptr,
    table_ptr,
    PRODUCT: gl.constexpr,
    TILE: gl.constexpr,
    OVERLAP: gl.constexpr,
):
    DTYPE: gl.constexpr = out_ptr.dtype.element_ty
    scales, outputs = (hidden_scale_ptr, weight_scale_ptr, None), (out_ptr, None)
    matrix = weight_desc, weight_ptr
    _project(matrix, scales, hidden_ptr, outputs, table_ptr, DTYPE, PRODUCT, TILE, OVERLAP)
