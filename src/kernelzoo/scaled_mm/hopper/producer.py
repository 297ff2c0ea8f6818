"""The warp group that fills the stages: with the weights, the tokens and, in blocks, the scales.

A kernel's first descriptors are those of its weights. That of x follows, if x is quantised already.
`operands` are x, its scales, and those of each half of the weights.
"""

from ...fp8.formulas import finite_abs, scale_for
from ...moe.formulas import SCALE_BLOCK
from ...runtime.gluon import gl, jit
from ...runtime.hopper.gemm_pipeline import advance
from ...runtime.hopper.tma_pipeline import (
    acquire,
    load_box,
    prefetch_box,
    prefetch_descriptors,
    run_ptx,
    thread_index,
    wait_until_empty,
)
from ...runtime.pdl import gdc_wait, prefetch_lines
from ..formulas import in_fp32, quantized, scale_stride
from .schedule import locate, own_tiles
from .tiles import SCALE_SLOT_BYTES

_SLOT_BYTES = gl.constexpr(SCALE_SLOT_BYTES)
_WARPS = gl.constexpr(4)
_WHOLE_IN_A_WARP = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [1, 4], [1, 0]))
"""To Gluon the warps hold copies of a K step's values. In truth each has a step of its own."""


@jit
def scale_slot(pipeline, stage, TILE: gl.constexpr):
    """Room for the scales of 128 tokens, and then for one of each half of the weights."""
    return pipeline + (stage - TILE.stages) * _SLOT_BYTES


@jit
def _weight_scales(operands, place, step, GEMM: gl.constexpr):
    pointers = ()
    for half in gl.static_range(2):
        block = gl.minimum(place[1][half], GEMM.width - 1) // SCALE_BLOCK
        pointers += (operands[2 + half] + block * GEMM.row_scale_stride + step,)
    return pointers


@jit
def _arrive_with(loaded, slot, full):
    """For one thread. Store the weights' scales first."""
    run_ptx(
        "st.shared.v2.b32 [$1 + 512], {$2, $3}; mbarrier.arrive.shared::cta.b64 _, [$4];",
        slot,
        in_fp32(loaded[0]).to(gl.int32, bitcast=True),
        in_fp32(loaded[1]).to(gl.int32, bitcast=True),
        full,
    )


@jit
def _load_weights(pipeline, position, place, step, context, KERNEL: gl.constexpr, GEMM, TILE):
    address, full = acquire(pipeline, position, TILE, TILE.weight_rows * SCALE_BLOCK)
    for half in gl.static_range(2 if GEMM.stacked else 1):
        box = address + (TILE.tokens + half * TILE.weight_rows // 2) * SCALE_BLOCK
        load_box(KERNEL, half, place[1][half], step * SCALE_BLOCK, box, full, 1, TILE.all_tokens)


@jit
def _load_x(pipeline, position, place, step, context, KERNEL: gl.constexpr, GEMM, TILE):
    address, full = acquire(pipeline, position, TILE, TILE.tokens * SCALE_BLOCK)
    load_box(KERNEL, 2 if GEMM.stacked else 1, place[0], step * SCALE_BLOCK, address, full)


@jit
def _load_scales(pipeline, position, place, step, context, KERNEL: gl.constexpr, GEMM, TILE):
    rows, operands = context
    pointers = _weight_scales(operands, place, step, GEMM)
    loaded = gl.load(pointers[0]), gl.load(pointers[1])
    size = 4 * gl.minimum(scale_stride(rows).to(gl.int32) - place[0], TILE.tokens)
    source = operands[1] + step * scale_stride(rows) + place[0]
    full = wait_until_empty(pipeline, position, TILE)[1]
    slot = scale_slot(pipeline, position[0], TILE)
    gl.inline_asm_elementwise(
        """mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$4], $3;
        cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$1], [$2], $3, [$4];""",
        "=r,r,l,r,r",
        [slot, source.to(gl.int64), size, full],
        gl.int32,
        False,
        1,
    )
    _arrive_with(loaded, slot, full)


@jit
def _each_step(load: gl.constexpr, pipeline, rows, operands, KERNEL: gl.constexpr, GEMM, TILE):
    start, count, stride = own_tiles(rows, GEMM, TILE)
    position = gl.to_tensor(0), gl.to_tensor(0)
    for tile in range(start, count, stride):
        place = locate(tile, rows, GEMM, TILE)
        for step in range(place[2][0], place[2][1]):
            load(pipeline, position, place, step, (rows, operands), KERNEL, GEMM, TILE)
            position = advance(position[0], position[1], TILE.stages)


@jit
def _prefetch_scales(rows, operands, GEMM, TILE):
    place = locate(gl.program_id(0), rows, GEMM, TILE)
    pointers = _weight_scales(operands, place, place[2][0], GEMM)
    prefetch_lines(pointers[0])
    prefetch_lines(pointers[1])


@jit
def _prefetch_weights(rows, warp, KERNEL: gl.constexpr, GEMM, TILE):
    """Every fourth step's: L2 is hardly faster than DRAM, which a run of hits would leave idle."""
    _, starts, steps = locate(gl.program_id(0), rows, GEMM, TILE)
    step = steps[0] + _WARPS * warp
    if step < steps[1]:
        for half in gl.static_range(2 if GEMM.stacked else 1):
            prefetch_box(KERNEL, half, starts[half], step * SCALE_BLOCK)


@jit
def copy_operands(pipeline, rows, operands, KERNEL: gl.constexpr, GEMM, TILE, PDL):
    """The first threads of three warps load the weights, x and the scales.

    The kernel before is the op's own, which quantised x, and has waited for all earlier ones. So
    the weights need no wait, and fill the stages while it is finishing.
    """
    thread = thread_index()
    if thread == 0:
        _each_step(_load_weights, pipeline, rows, operands, KERNEL, GEMM, TILE)
    elif thread == 32:
        prefetch_descriptors(KERNEL, 3 if GEMM.stacked else 2)
        gdc_wait(PDL, LAUNCH_DEPENDENTS=False)
        _each_step(_load_x, pipeline, rows, operands, KERNEL, GEMM, TILE)
        gdc_wait(PDL and TILE.launches_next)
    elif GEMM.blocks:
        if thread == 64:
            _prefetch_scales(rows, operands, GEMM, TILE)
            gdc_wait(PDL, LAUNCH_DEPENDENTS=False)
            _each_step(_load_scales, pipeline, rows, operands, KERNEL, GEMM, TILE)


@jit
def _store_quantized(x_ptr, rows, step, address, slot, GEMM: gl.constexpr, TILE: gl.constexpr):
    """For one warp. Fill a stage's tokens, whose lines are swizzled, and their scales."""
    token = gl.arange(0, TILE.tokens, gl.SliceLayout(1, _WHOLE_IN_A_WARP))[:, None]
    k = gl.arange(0, SCALE_BLOCK, gl.SliceLayout(0, _WHOLE_IN_A_WARP))[None, :]
    column = step * SCALE_BLOCK + k
    x = gl.load(x_ptr + token * GEMM.k + column, (token < rows) & (column < GEMM.k), 0.0)
    x = x.to(gl.float32)
    scale = scale_for(gl.max(finite_abs(x), 1), True)[:, None]
    values = quantized(x, scale, True).to(gl.uint8, bitcast=True)
    places = address + token * SCALE_BLOCK + (k ^ token % 8 * 16)
    STORE: gl.constexpr = "st.shared.v4.b32 [$8], {$4, $5, $6, $7};"
    gl.inline_asm_elementwise(
        STORE, "=r," * 4 + "r," * 19 + "r", [values, places], gl.uint8, False, 16
    )
    run_ptx("st.shared.b32 [$1], $2;", slot + 4 * token, scale.to(gl.int32, bitcast=True))
    run_ptx("fence.proxy.async.shared::cta; bar.warp.sync 0xffffffff;")


@jit
def quantize_operands(pipeline, rows, operands, KERNEL: gl.constexpr, GEMM, TILE, PDL):
    """The warps take turns to fill a stage. One quantises x while its weights are on their way.

    There must be a stage for each warp, or one could mistake an earlier phase of a barrier.
    """
    start, count, stride = own_tiles(rows, GEMM, TILE)
    warp, leads = thread_index() // 32, thread_index() % 32 == 0
    if leads:
        prefetch_descriptors(KERNEL, 2 if GEMM.stacked else 1)
        _prefetch_scales(rows, operands, GEMM, TILE)
        if TILE.prefetches:
            _prefetch_weights(rows, warp, KERNEL, GEMM, TILE)
    gdc_wait(PDL, LAUNCH_DEPENDENTS=False)
    stage, phase, skipped = warp, 0, warp
    for tile in range(start, count, stride):
        place = locate(tile, rows, GEMM, TILE)
        step = place[2][0] + skipped
        while step < place[2][1]:
            address, full = wait_until_empty(pipeline, (stage, phase), TILE)
            if leads:
                _load_weights(pipeline, (stage, phase), place, step, None, KERNEL, GEMM, TILE)
            pointers = _weight_scales(operands, place, step, GEMM)
            loaded, slot = (
                (gl.load(pointers[0]), gl.load(pointers[1])),
                scale_slot(pipeline, stage, TILE),
            )
            _store_quantized(operands[0], rows, step, address, slot, GEMM, TILE)
            if leads:
                _arrive_with(loaded, slot, full)
            step, wraps = step + _WARPS, (stage + _WARPS >= TILE.stages).to(gl.int32)
            stage, phase = stage + _WARPS - wraps * TILE.stages, phase ^ wraps
        skipped = step - place[2][1]
    if warp == 0:
        gdc_wait(PDL and TILE.launches_next)
