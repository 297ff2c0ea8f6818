"""Device functions from the gate and up projections to the hidden values, and back.

GEMM is a `specs.Gemm`. All tensors but the router weights have the dtype of x.
"""

import triton
import triton.language as tl

from ..mlp.activations import gated, gated_gradients, widen


@triton.jit
def _factors(gate, up, GEMM: tl.constexpr):
    """Clamp both, in a way that keeps a NaN."""
    if GEMM.limit is not None:
        wide_gate, wide_up = widen(gate), widen(up)
        gate = tl.where(wide_gate > GEMM.limit, GEMM.limit, wide_gate).to(gate.dtype)
        wide_up = tl.where(wide_up > GEMM.limit, GEMM.limit, wide_up)
        up = tl.where(wide_up < -GEMM.limit, -GEMM.limit, wide_up).to(up.dtype)
    if GEMM.activation == "swigluoai":
        up = (widen(up) + 1.0).to(up.dtype)
    return widen(gate), up


@triton.jit
def hidden_values(gate, up, GEMM: tl.constexpr):
    ACTIVATION: tl.constexpr = GEMM.activation
    gate, up = _factors(gate, up, GEMM)
    return gated(gate, up, ACTIVATION)


@triton.jit
def gating_gradients(grad, weight, gate, up, GEMM: tl.constexpr):
    """`grad` is the hidden values' gradient if the router's `weight` were one.

    Return the gradients of `gate` and `up`, the hidden values times `weight`, and the terms whose
    sum over a row is the gradient of `weight`. That way the down projection need not be kept.
    """
    ACTIVATION: tl.constexpr = GEMM.activation
    DTYPE: tl.constexpr = gate.dtype
    first, second = _factors(gate, up, GEMM)
    hidden, grad = widen(gated(first, second, ACTIVATION)), widen(grad)
    grad_gate, grad_up = gated_gradients((grad * weight).to(DTYPE), first, second, ACTIVATION)
    if GEMM.limit is not None:
        grad_gate = tl.where(widen(gate) > GEMM.limit, 0.0, grad_gate).to(DTYPE)
        grad_up = tl.where(tl.abs(widen(up)) > GEMM.limit, 0.0, grad_up).to(DTYPE)
    return grad_gate, grad_up, (hidden * weight).to(DTYPE), grad * hidden
