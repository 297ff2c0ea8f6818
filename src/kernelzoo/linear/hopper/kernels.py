"""GEMMs of several terms, on the main loop of `runtime.hopper.persistent_gemm`.

The number of terms varies, so the descriptors go by their places: each term's left operand, each
term's right ones, the epilogue's sources, and the results. Those that are left over are None.
"""

from ...mlp.hopper.kernels import activate, differentiate
from ...runtime.gluon import gl, jit
from ...runtime.hopper.persistent_gemm import run_tiles, stateless, store_rounded


@jit(do_not_specialize=["rows"])
def linear_tma(
    desc0,
    desc1,
    desc2,
    desc3,
    desc4,
    desc5,
    desc6,
    desc7,
    desc8,
    rows,
    K: gl.constexpr,
    ACTIVATION: gl.constexpr,
    TILE: gl.constexpr,
    PDL: gl.constexpr,
):
    """A layer's output, or the gradient of the input that several layers share."""
    run_tiles("linear_tma", rows, K, ACTIVATION, stateless, store_rounded, TILE, PDL)


@jit(do_not_specialize=["rows"])
def linear_gated_fwd_tma(
    desc0,
    desc1,
    desc2,
    desc3,
    desc4,
    desc5,
    desc6,
    desc7,
    desc8,
    rows,
    K: gl.constexpr,
    ACTIVATION: gl.constexpr,
    TILE: gl.constexpr,
    PDL: gl.constexpr,
):
    """Both projections of a gated MLP, and the activation."""
    run_tiles("linear_gated_fwd_tma", rows, K, ACTIVATION, stateless, activate, TILE, PDL)


@jit(do_not_specialize=["rows"])
def linear_gated_bwd_tma(
    desc0,
    desc1,
    desc2,
    desc3,
    desc4,
    desc5,
    desc6,
    desc7,
    desc8,
    rows,
    K: gl.constexpr,
    ACTIVATION: gl.constexpr,
    TILE: gl.constexpr,
    PDL: gl.constexpr,
):
    """The gradient of the hidden values, which is never stored, and from it the projections'."""
    run_tiles("linear_gated_bwd_tma", rows, K, ACTIVATION, stateless, differentiate, TILE, PDL)


@jit(do_not_specialize=["rows", "k"])
def weight_gradient_tma(
    grad_desc, x_desc, out_desc, rows, k, TILE: gl.constexpr, PDL: gl.constexpr
):
    """One term, whose K is the number of tokens."""
    run_tiles("weight_gradient_tma", rows, k, None, stateless, store_rounded, TILE, PDL)
