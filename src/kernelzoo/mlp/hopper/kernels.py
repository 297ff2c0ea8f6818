"""The gated MLP's large GEMMs on sm_90. `runtime.hopper.gemm_pipeline` has their main loop."""

from ...runtime.gluon import (
    barrier,
    gl,
    hopper,
    jit,
    mbarrier,
    reshaped,
    start_load,
    start_store,
    tma,
)
from ...runtime.hopper.gemm_pipeline import (
    BLOCK_K,
    corner,
    new_barriers,
    new_buffers,
    new_grid,
    new_pipeline,
    run_tiles,
    tile_count,
    unpacked,
)
from ...runtime.pdl import gdc_wait
from ..activations import gated, gated_gradients, widen


@jit
def _store_part(
    parts,
    outputs,
    tile,
    grid,
    part,
    OUTPUT: gl.constexpr,
    ACTIVATION: gl.constexpr,
    WARPGROUP: gl.constexpr,
):
    """Store some columns of the hidden values (OUTPUT 0), or of the gate or the up projection."""
    descs, buffers = outputs
    gate, up = parts[0], parts[len(parts) // 2]
    if OUTPUT == 0:
        values = gated(
            unpacked(gate, buffers.dtype), unpacked(up, buffers.dtype).to(buffers.dtype), ACTIVATION
        )
    else:
        values = unpacked(gate if OUTPUT == 1 else up, buffers.dtype)
    row, column = corner(tile, grid, WARPGROUP)
    # A group's two buffers alternate, also from tile to tile, since it has an even number of parts.
    buffer = buffers.index(2 * WARPGROUP + (part * len(descs) + OUTPUT) % 2)
    tma.store_wait(1)
    barrier()
    buffer.store(values.to(buffer.dtype))
    hopper.fence_async_shared()
    barrier()
    start_store(descs[OUTPUT], [row, column + part * values.shape[1]], buffer)


@jit(do_not_specialize=["rows"])
def gated_projection_fwd_tma(
    x_desc,
    gate_weight_desc,
    up_weight_desc,
    hidden_desc,
    gate_desc,
    up_desc,
    rows,
    ACTIVATION: gl.constexpr,
    K: gl.constexpr,
    WIDTH: gl.constexpr,
    GROUP_M: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
):
    """Both projections, as one GEMM of twice the width, and the activation."""
    COLUMNS: gl.constexpr = gate_weight_desc.block_shape[0]
    weight_buffers = new_buffers(gate_weight_desc, 2 * STAGES)
    pipeline = new_pipeline(x_desc, reshaped(weight_buffers, [STAGES, 2 * COLUMNS, BLOCK_K]))
    descs = (hidden_desc,) if gate_desc is None else (hidden_desc, gate_desc, up_desc)
    outputs = descs, new_buffers(hidden_desc, 4)
    gdc_wait(PDL)
    run_tiles(
        x_desc,
        (gate_weight_desc, up_weight_desc),
        weight_buffers,
        pipeline,
        new_grid(rows, WIDTH, COLUMNS, GROUP_M, REPEAT=True),
        outputs,
        _store_part,
        ACTIVATION,
        PARTS=COLUMNS // hidden_desc.block_shape[1],
        PIECES=len(descs),
        LINEAR=True,
        K=K,
    )


@jit
def _fetch_part(outputs, tile, grid, part, PARTS: gl.constexpr, WARPGROUP: gl.constexpr):
    """Start loading a part of both projections. Parts from PARTS on are the next tile's."""
    descs, buffers, arrived = outputs
    SLOTS: gl.constexpr = arrived.shape[0] // 2
    slot = SLOTS * WARPGROUP + part % SLOTS
    tile += part // PARTS * gl.num_programs(0)
    if tile < tile_count(grid):
        row, column = corner(tile, grid, WARPGROUP)
        column += part % PARTS * buffers.shape[2]
        mbarrier.expect(arrived.index(slot), 2 * descs[0].block_type.nbytes)
        for i in gl.static_range(2):
            start_load(descs[i], [row, column], arrived.index(slot), buffers.index(2 * slot + i))


@jit
def _differentiate_part(
    parts,
    outputs,
    tile,
    grid,
    part,
    PIECE: gl.constexpr,
    ACTIVATION: gl.constexpr,
    WARPGROUP: gl.constexpr,
):
    """Turn some columns of the projections into their gradients, in a slot of shared memory.

    The second PIECE, a few steps later, refills the slot once its stores have left.
    """
    descs, buffers, arrived = outputs
    SLOTS: gl.constexpr = arrived.shape[0] // 2
    PARTS: gl.constexpr = len(parts)
    if PIECE == 0:
        slot = SLOTS * WARPGROUP + part % SLOTS
        uses = (tile // gl.num_programs(0) * PARTS + part) // SLOTS
        mbarrier.wait(arrived.index(slot), uses & 1)
        grad = unpacked(parts[0], buffers.dtype)
        LAYOUT: gl.constexpr = grad.type.layout
        gate, up = buffers.index(2 * slot), buffers.index(2 * slot + 1)
        grad_gate, grad_up = gated_gradients(
            grad.to(up.dtype), widen(gate.load(LAYOUT)), up.load(LAYOUT), ACTIVATION
        )
        gate.store(grad_gate)
        up.store(grad_up)
        hopper.fence_async_shared()
        barrier()
        row, column = corner(tile, grid, WARPGROUP)
        start_store(descs[2], [row, column + part * grad.shape[1]], gate)
        start_store(descs[3], [row, column + part * grad.shape[1]], up)
    else:
        tma.store_wait(0)
        barrier()
        _fetch_part(outputs, tile, grid, part + SLOTS, PARTS, WARPGROUP)


@jit(do_not_specialize=["rows"])
def gated_projection_bwd_tma(
    grad_desc,
    down_weight_desc,
    gate_desc,
    up_desc,
    grad_gate_desc,
    grad_up_desc,
    rows,
    ACTIVATION: gl.constexpr,
    K: gl.constexpr,
    WIDTH: gl.constexpr,
    GROUP_M: gl.constexpr,
    STAGES: gl.constexpr,
    SLOTS: gl.constexpr,
    PDL: gl.constexpr,
):
    """The gradient of the hidden values, which is never stored, and from it the projections'."""
    COLUMNS: gl.constexpr = down_weight_desc.block_shape[1]
    PARTS: gl.constexpr = COLUMNS // gate_desc.block_shape[1]
    weight_buffers = new_buffers(down_weight_desc, STAGES)
    pipeline = new_pipeline(grad_desc, weight_buffers)
    descs = gate_desc, up_desc, grad_gate_desc, grad_up_desc
    outputs = descs, new_buffers(gate_desc, 4 * SLOTS), new_barriers(2 * SLOTS, 1)
    grid = new_grid(rows, WIDTH, COLUMNS, GROUP_M, REPEAT=False)
    gdc_wait(PDL)
    hopper.fence_async_shared()
    barrier()
    for group in gl.static_range(2):
        for part in gl.static_range(SLOTS):
            _fetch_part(outputs, gl.program_id(0), grid, part, PARTS, group)
    run_tiles(
        grad_desc,
        (down_weight_desc,),
        weight_buffers,
        pipeline,
        grid,
        outputs,
        _differentiate_part,
        ACTIVATION,
        PARTS=PARTS,
        PIECES=2,
        LINEAR=False,
        K=K,
    )
