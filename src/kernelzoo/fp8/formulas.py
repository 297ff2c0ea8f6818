"""Device functions for the elementwise steps of the FP8 ops, shared by Triton and Gluon kernels."""

import triton
import triton.language as tl

from ..mlp.activations import activated

FP8_MAX = tl.constexpr(448.0)
_SMALLEST_NORMAL = tl.constexpr(2.0**-126)


@triton.jit
def finite_abs(values):
    magnitudes = tl.abs(values)
    return tl.where(magnitudes < float("inf"), magnitudes, 0.0)


@triton.jit
def quotient(values, divisor, INLINE: tl.constexpr):
    """Divide, rounding to nearest. `div_rn` calls a subroutine for zeros, and serialises `wgmma`.

    The INLINE form corrects an estimate once. That is exact wherever the quotient is an fp32 value,
    as every tie between two FP8 values is.
    """
    if INLINE:
        reciprocal = 1.0 / divisor
        estimate = values * reciprocal
        corrected = tl.fma(tl.fma(-estimate, divisor, values), reciprocal, estimate)
        return tl.where(tl.abs(estimate) < float("inf"), corrected, estimate)
    else:
        return tl.div_rn(values, divisor)


@triton.jit
def scale_for(amax, INLINE: tl.constexpr = False):
    """Return the scale that maps `amax` to the largest FP8 value."""
    scale = tl.maximum(quotient(amax, FP8_MAX, INLINE), _SMALLEST_NORMAL)
    return tl.where(amax == 0, 1.0, scale)


@triton.jit
def fp8_bits(values, NATIVE: tl.constexpr):
    """Round fp32 to the nearest float8_e4m3fn, as a byte. It saturates, and keeps NaN."""
    if NATIVE:
        # Triton's own cast rounds twice on sm_89, by way of fp16.
        return tl.inline_asm_elementwise(
            "cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;", "=h,r,r", [values], tl.uint8, True, 2
        )
    else:
        magnitude = tl.minimum(tl.abs(values), FP8_MAX)
        bits = magnitude.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        # At 2**14 the step of fp32 is that of the subnormals, so the addition rounds to it.
        subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(values != values, 0x7F, tl.where(magnitude < 0.015625, subnormal, normal))
        return (code | ((values.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def requantized(values, inverse_scale, reciprocal, NATIVE: tl.constexpr):
    """Q(values * inverse_scale / scale), with the scale's reciprocal, as PyTorch does on a GPU.

    ptxas 12.8 miscompiles the FP8 conversion of four values that it can prove equal, such as
    padding. So callers mask any padding that gets used by a run-time bound, never by a constant.
    """
    scaled = values.to(tl.float32) * inverse_scale.to(tl.float32) * reciprocal
    return fp8_bits(scaled, NATIVE).to(tl.float8e4nv, bitcast=True)


@triton.jit
def hidden_values(acc, alpha, bias, inverse_scale, reciprocal, NATIVE: tl.constexpr):
    values = activated(acc * alpha + bias.to(tl.float32), "gelu_tanh")
    return requantized(values, inverse_scale, reciprocal, NATIVE)


@triton.jit
def output_values(acc, alpha, bias, gate, residual):
    values = (acc * alpha + bias.to(tl.float32)) * tl.cast(gate, tl.float32)
    return (values + residual.to(tl.float32)).to(residual.dtype)
