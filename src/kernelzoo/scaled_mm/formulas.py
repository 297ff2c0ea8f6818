"""Device functions for the scales, shared by Triton and Gluon kernels."""

import triton
import triton.language as tl

from ..fp8.formulas import fp8_bits, quotient


@triton.jit
def quantized(values, scale, NATIVE: tl.constexpr):
    return fp8_bits(quotient(values, scale, True), NATIVE).to(tl.float8e4nv, bitcast=True)


@triton.jit
def scale_stride(rows):
    """The scales of x are column-major. A group's are padded to 16 bytes, for TMA to copy."""
    return tl.cast((rows + 3) // 4 * 4, tl.int64)


@triton.jit
def in_fp32(scales):
    """Bytes are ue8m0, which is fp32's exponent, except that 0 is 2**-127 and 255 is NaN."""
    if scales.dtype.is_uint8():
        exponent = scales.to(tl.int32)
        special = ((exponent == 0) | (exponent == 255)).to(tl.int32)
        return (exponent << 23 | special << 22).to(tl.float32, bitcast=True)
    else:
        return scales.to(tl.float32)
