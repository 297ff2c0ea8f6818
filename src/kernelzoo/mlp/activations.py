"""Device functions for the activations. Each one is gate * p(gate), with p between 0 and 1."""

import triton
import triton.language as tl

SWIGLUOAI_ALPHA = tl.constexpr(1.702)
"""The experts of gpt-oss have p(gate) = sigmoid(alpha * gate)."""
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def widen(values):
    """fp32 results get fp64 arithmetic, since the fast exponential is off by several roundings."""
    if values.dtype == tl.float32:
        return values.to(tl.float64)
    else:
        return values.to(tl.float32)


@triton.jit
def _sigmoid_base_2(minus_z):
    # Two instructions, where a division takes several more to check its range.
    root = tl.rsqrt(1.0 + tl.exp2(minus_z))
    return root * root


@triton.jit
def _normal_cdf(gate):
    if gate.dtype == tl.float64:
        return 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    else:
        # A minimax fit of the tail's log2, in under half the instructions of erf. Its relative
        # error is 6e-6 up to 3 and 4e-5 up to 5.5, and it keeps falling beyond.
        magnitude = tl.abs(gate)
        fit = magnitude * -1.38084056e-06 + 5.38116874e-05
        fit = fit * magnitude - 8.78842955e-04
        fit = fit * magnitude + 8.34043976e-03
        fit = fit * magnitude - 5.36851995e-02
        fit = fit * magnitude - 0.458679020
        fit = fit * magnitude - 1.15118515
        tail = tl.exp2(fit * magnitude - 1.0)
        return tl.where(gate < 0, tail, 1.0 - tail)


@triton.jit
def _fraction(gate, ACTIVATION: tl.constexpr):
    """Return p and its derivative. The compiler drops the derivative where it is not used."""
    if ACTIVATION == "gelu":
        fraction = _normal_cdf(gate)
        slope = 0.3989422804014327 * tl.exp2(gate * gate * (-0.5 * _LOG2_E))
    elif ACTIVATION == "silu":
        fraction = _sigmoid_base_2(gate * -_LOG2_E)
        slope = fraction - fraction * fraction
    elif ACTIVATION == "swigluoai":
        fraction = _sigmoid_base_2(gate * (-SWIGLUOAI_ALPHA * _LOG2_E))
        slope = (fraction - fraction * fraction) * SWIGLUOAI_ALPHA
    else:
        # (1 + tanh(z)) / 2 is sigmoid(2z). That form keeps its precision for negative gates, which
        # the GPU's own tanh instruction does not.
        LINEAR: tl.constexpr = 1.5957691216057308  # 2 * sqrt(2 / pi)
        CUBIC: tl.constexpr = 0.044715 * LINEAR
        square = gate * gate
        fraction = _sigmoid_base_2(gate * (square * (-CUBIC * _LOG2_E) - LINEAR * _LOG2_E))
        slope = (fraction - fraction * fraction) * (square * (3 * CUBIC) + LINEAR)
    return fraction, slope


@triton.jit
def activated(gate, ACTIVATION: tl.constexpr):
    return gate * _fraction(gate, ACTIVATION)[0]


@triton.jit
def _operand(values, DTYPE: tl.constexpr):
    """Round a half-precision factor as eager PyTorch does, so that the results follow its own."""
    if DTYPE.is_fp32():
        return values.to(tl.float64)
    else:
        return values.to(DTYPE)


@triton.jit
def gated(gate, up, ACTIVATION: tl.constexpr):
    """Return act(gate) * up, in the dtype of `up`. `gate` has been widened."""
    return (_operand(activated(gate, ACTIVATION), up.dtype) * up).to(up.dtype)


@triton.jit
def gated_gradients(grad, gate, up, ACTIVATION: tl.constexpr):
    """Return the gradients of `gate` and `up`, given that of `gated`."""
    fraction, slope = _fraction(gate, ACTIVATION)
    grad_gate = (_operand(grad, up.dtype) * up).to(gate.dtype) * (fraction + gate * slope)
    return grad_gate.to(up.dtype), (_operand(gate * fraction, up.dtype) * grad).to(up.dtype)
