"""Device functions for the weights' scales, shared by Triton and Gluon kernels."""

import triton
import triton.language as tl


@triton.jit
def in_fp32(scales):
    """Bytes are ue8m0, which is fp32's exponent, except that 0 is 2**-127 and 255 is NaN."""
    if scales.dtype.is_uint8():
        exponent = scales.to(tl.int32)
        special = ((exponent == 0) | (exponent == 255)).to(tl.int32)
        return (exponent << 23 | special << 22).to(tl.float32, bitcast=True)
    else:
        return scales.to(tl.float32)
