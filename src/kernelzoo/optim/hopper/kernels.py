"""AdamW as the epilogue of a weight gradient's GEMM, on `runtime.hopper.persistent_gemm`."""

from ...runtime.gluon import gl, jit
from ...runtime.hopper.persistent_gemm import rounded, run_tiles, unpacked
from ...runtime.hopper.slots import read, write


@jit
def _load_factors(context, place, TILE: gl.constexpr):
    return gl.load(context[0]), gl.load(context[0] + 1), gl.load(context[0] + 2)


@jit
def _update(parts, buffers, factors, context, place, PIECE: gl.constexpr, TILE: gl.constexpr):
    """Each value is written as soon as it is known, since few registers are left.

    The root and the quotient are good to two units in the last place of fp32. Exact ones would be
    calls, which serialise the GEMM.
    """
    step_size, root_correction, decay = factors
    _, rate1, rate2, eps = context
    like, grad = rounded(parts[0], TILE), unpacked(parts[0], TILE)
    square = read(buffers[2], like).to(gl.float32)
    square += rate2 * (grad * grad - square)
    write(buffers[2], square.to(like.dtype))
    ROOT: gl.constexpr = "sqrt.approx.f32 $0, $1;"
    root = gl.inline_asm_elementwise(ROOT, "=f,f", [square], gl.float32, True, 1)
    mean = read(buffers[1], like).to(gl.float32)
    mean += rate1 * (grad - mean)
    write(buffers[1], mean.to(like.dtype))
    change = step_size * mean / (root * root_correction + eps)
    param = read(buffers[0], like).to(gl.float32)
    write(buffers[0], (param - decay * param - change).to(like.dtype))
    return factors


@jit(do_not_specialize=["rows", "k"])
def adamw_weight_gradient_tma(
    grad_desc,
    x_desc,
    param_desc,
    mean_desc,
    square_desc,
    new_param_desc,
    new_mean_desc,
    new_square_desc,
    factors_ptr,
    rate1,
    rate2,
    eps,
    rows,
    k,
    TILE: gl.constexpr,
    PDL: gl.constexpr,
):
    """Update a weight with `grad.T @ x`, which is rounded to its dtype and never stored."""
    context = factors_ptr, rate1, rate2, eps
    run_tiles("adamw_weight_gradient_tma", rows, k, context, _load_factors, _update, TILE, PDL)
