"""The gated MLP's large GEMMs on sm_90. `runtime.hopper.persistent_gemm` has their main loop."""

from ...runtime.gluon import gl, jit
from ...runtime.hopper.persistent_gemm import rounded, run_tiles, stateless, store_rounded, unpacked
from ...runtime.hopper.slots import read, write
from ..activations import gated, gated_gradients, widen


@jit
def activate(
    parts, buffers, state, ACTIVATION: gl.constexpr, place, OUTPUT: gl.constexpr, TILE: gl.constexpr
):
    """Store some columns of the hidden values (OUTPUT 0), or of the gate or the up projection."""
    gate, up = parts[0], parts[len(parts) // 2]
    if OUTPUT == 0:
        values = gated(unpacked(gate, TILE), rounded(up, TILE), ACTIVATION)
    else:
        values = rounded(gate if OUTPUT == 1 else up, TILE)
    write(buffers[0], values)
    return state


@jit(do_not_specialize=["rows"])
def gated_projection_fwd_tma(
    x_desc,
    gate_weight_desc,
    up_weight_desc,
    hidden_desc,
    gate_desc,
    up_desc,
    rows,
    K: gl.constexpr,
    ACTIVATION: gl.constexpr,
    TILE: gl.constexpr,
    PDL: gl.constexpr,
):
    """Both projections, as one GEMM of twice the width, and the activation."""
    KERNEL: gl.constexpr = "gated_projection_fwd_tma"
    run_tiles(KERNEL, rows, K, ACTIVATION, stateless, activate, TILE, PDL)


@jit(do_not_specialize=["rows"])
def down_projection_fwd_tma(
    hidden_desc, weight_desc, out_desc, rows, K: gl.constexpr, TILE: gl.constexpr, PDL: gl.constexpr
):
    """A plain GEMM. Unlike cuBLAS's it uses PDL."""
    KERNEL: gl.constexpr = "down_projection_fwd_tma"
    run_tiles(KERNEL, rows, K, None, stateless, store_rounded, TILE, PDL)


@jit(do_not_specialize=["rows"])
def input_gradient_tma(
    grad_gate_desc,
    grad_up_desc,
    gate_weight_desc,
    up_weight_desc,
    out_desc,
    rows,
    K: gl.constexpr,
    TILE: gl.constexpr,
    PDL: gl.constexpr,
):
    """The sum of two GEMMs, as one of twice the K."""
    KERNEL: gl.constexpr = "input_gradient_tma"
    run_tiles(KERNEL, rows, K, None, stateless, store_rounded, TILE, PDL)


@jit
def differentiate(
    parts, buffers, state, ACTIVATION: gl.constexpr, place, PIECE: gl.constexpr, TILE: gl.constexpr
):
    """Turn some columns of the projections into their gradients."""
    grad = rounded(parts[0], TILE)
    gate, up = read(buffers[0], grad), read(buffers[1], grad)
    grad_gate, grad_up = gated_gradients(grad, widen(gate), up, ACTIVATION)
    write(buffers[1], grad_up)
    write(buffers[0], grad_gate)
    return state


@jit(do_not_specialize=["rows"])
def gated_projection_bwd_tma(
    grad_desc,
    down_weight_desc,
    gate_desc,
    up_desc,
    grad_gate_desc,
    grad_up_desc,
    rows,
    K: gl.constexpr,
    ACTIVATION: gl.constexpr,
    TILE: gl.constexpr,
    PDL: gl.constexpr,
):
    """The gradient of the hidden values, which is never stored, and from it the projections'."""
    KERNEL: gl.constexpr = "gated_projection_bwd_tma"
    run_tiles(KERNEL, rows, K, ACTIVATION, stateless, differentiate, TILE, PDL)
