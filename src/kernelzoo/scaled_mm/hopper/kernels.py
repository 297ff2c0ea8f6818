"""Persistent kernels of the FP8 linear layers on sm_90.

They have the tiles of the experts' FP8 GEMMs, but no row has to be gathered, so TMA loads them all.
A stage of their `tma_pipeline` holds 128 of K for the tokens, and for two halves of the weights:
gate and up rows, or else two ranges of rows.

docs/kernels.md has the reasons for their design, and the other designs that have been timed and are
no faster.
"""

from ...moe.hopper.producer import ONE_EACH
from ...runtime.gluon import gl, jit
from ...runtime.hopper.gemm_pipeline import WARPGROUP_ROWS
from ...runtime.hopper.tma_pipeline import new_pipeline
from ...runtime.pdl import gdc_wait
from ..formulas import in_fp32
from .epilogues import activate, add_bias
from .main_loops import result_layout, tokens_left, weights_left
from .producer import copy_operands, quantize_operands
from .schedule import locate, own_tiles


@jit
def _load_whole_scales(operands, token, starts, rows, GEMM: gl.constexpr, TILE: gl.constexpr):
    """Those that hold for all of K: of a warp group's tokens, and of each half of the weights."""
    HALF: gl.constexpr = TILE.weight_rows // 2
    TOKENS: gl.constexpr = TILE.tokens // TILE.consumers
    token += gl.arange(0, TOKENS, gl.SliceLayout(1, result_layout(TILE)))
    loaded = (gl.load(operands[1] + gl.minimum(token, rows - 1)),)
    for half in gl.static_range(2):
        pointers = operands[2 + half]
        if GEMM.row_scale_stride != 0:
            pointers += gl.minimum(starts[half] + gl.arange(0, HALF, ONE_EACH), GEMM.width - 1)
        loaded += (gl.load(pointers),)
    return loaded


@jit
def _scaled(acc, x_scale, weight_scale, GEMM: gl.constexpr):
    scale = in_fp32(weight_scale)
    if GEMM.row_scale_stride != 0:
        scale = gl.convert_layout(scale, gl.SliceLayout(0, acc.type.layout))[None, :]
    return acc * x_scale[:, None] * scale


@jit
def _consume(arguments, epilogue: gl.constexpr, DTYPE, GEMM, TILE, PDL, WARPGROUP: gl.constexpr):
    pipeline, rows, operands, outputs = arguments
    start, count, stride = own_tiles(rows, GEMM, TILE)
    gdc_wait(PDL, LAUNCH_DEPENDENTS=False)
    position = gl.to_tensor(0), gl.to_tensor(0)
    for tile in range(start, count, stride):
        token, starts, k = locate(tile, rows, GEMM, TILE)
        token += WARPGROUP * WARPGROUP_ROWS
        if not GEMM.blocks:
            own = _load_whole_scales(operands, token, starts, rows, GEMM, TILE)
        if TILE.weights_left:
            acc, position = weights_left(pipeline, position, k[1] - k[0], GEMM, TILE)
        else:
            acc, position = tokens_left(pipeline, position, k[1] - k[0], GEMM, TILE, WARPGROUP)
        if not GEMM.blocks:
            acc = _scaled(acc[0], own[0], own[1], GEMM), _scaled(acc[1], own[0], own[2], GEMM)
        work = tile % TILE.splits, token, rows - token, starts[0]
        epilogue(acc, outputs, work, rows, DTYPE, GEMM)


@jit
def _produce(pipeline, rows, operands, KERNEL: gl.constexpr, GEMM, TILE, PDL):
    if TILE.quantizes:
        quantize_operands(pipeline, rows, operands, KERNEL, GEMM, TILE, PDL)
    else:
        copy_operands(pipeline, rows, operands, KERNEL, GEMM, TILE, PDL)


@jit
def _run(
    KERNEL: gl.constexpr, rows, x, scales, outputs, epilogue: gl.constexpr, DTYPE, GEMM, TILE, PDL
):
    """The `pipeline` reaches the descriptors by the name of the KERNEL."""
    pipeline = new_pipeline(TILE, 3 if GEMM.blocks and not TILE.quantizes else 2, TILE.consumers)
    operands = (x if TILE.quantizes else None, scales[0], scales[1], scales[2])
    arguments = pipeline, rows, operands, outputs
    if TILE.consumers == 1:
        gl.warp_specialize(
            [
                (_produce, (pipeline, rows, operands, KERNEL, GEMM, TILE, PDL)),
                (_consume, (arguments, epilogue, DTYPE, GEMM, TILE, PDL, 0)),
            ],
            [4],
            [232],
        )
    else:
        gl.warp_specialize(
            [
                (_produce, (pipeline, rows, operands, KERNEL, GEMM, TILE, PDL)),
                (_consume, (arguments, epilogue, DTYPE, GEMM, TILE, PDL, 0)),
                (_consume, (arguments, epilogue, DTYPE, GEMM, TILE, PDL, 1)),
            ],
            [4, 4],
            [232, 232],
        )


@jit(do_not_specialize=["rows"])
def fp8_linear_persistent(
    weight_desc,
    x,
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
    """x is a descriptor, or a pointer where the tile quantises it."""
    scales, outputs = (x_scale_ptr, scale_ptr, scale_ptr), (out_ptr, bias_ptr)
    _run("fp8_linear_persistent", rows, x, scales, outputs, add_bias, DTYPE, GEMM, TILE, PDL)


@jit(do_not_specialize=["rows"])
def fp8_gated_persistent(
    gate_desc,
    up_desc,
    x,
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
    scales, outputs = (x_scale_ptr, gate_scale_ptr, up_scale_ptr), (hidden_ptr, hidden_scale_ptr)
    _run("fp8_gated_persistent", rows, x, scales, outputs, activate, DTYPE, GEMM, TILE, PDL)
