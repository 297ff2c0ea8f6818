"""Gluon device functions that hold pairs of 16-bit columns in int32."""

from ..gluon import gl, jit


@jit
def even_and_odd(tile):
    return tile.reshape((tile.shape[0], tile.shape[1] // 2, 2)).split()


@jit
def packed(acc, DTYPE: gl.constexpr):
    """Round pairs of columns into int32. As 16-bit values, ptxas would give each a register."""
    ROUND: gl.constexpr = (
        "cvt.rn.bf16x2.f32 $0, $2, $1;" if gl.bfloat16 == DTYPE else "cvt.rn.f16x2.f32 $0, $2, $1;"
    )
    even, odd = even_and_odd(acc)
    return gl.inline_asm_elementwise(ROUND, "=r,r,r", [even, odd], gl.int32, False, 1)


@jit
def paired(values):
    """As `packed`, for values that have 16 bits already."""
    even, odd = even_and_odd(values.to(gl.int16, bitcast=True))
    return gl.inline_asm_elementwise(
        "mov.b32 $0, {$1, $2};", "=r,h,h", [even, odd], gl.int32, True, 1
    )


@jit
def widened(pairs, DTYPE: gl.constexpr):
    """Return the values of packed pairs in fp32."""
    # ptxas would move a plain `mov` of the two halves up to where they were packed. Hence the swap.
    WIDEN: gl.constexpr = (
        "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        if gl.bfloat16 == DTYPE
        else """{
        .reg .b16 low, high;
        .reg .b32 swapped;
        prmt.b32 swapped, $2, $2, 0x1032;
        mov.b32 {high, low}, swapped;
        cvt.f32.f16 $0, low;
        cvt.f32.f16 $1, high;
        }"""
    )
    even, odd = gl.inline_asm_elementwise(
        WIDEN, "=r,=r,r", [pairs], (gl.float32, gl.float32), False, 1
    )
    return gl.join(even, odd).reshape((pairs.shape[0], 2 * pairs.shape[1]))


@jit
def halves(pairs, DTYPE: gl.constexpr):
    """Return the values of packed pairs as they are."""
    twice = gl.join(pairs, pairs).reshape((pairs.shape[0], 2 * pairs.shape[1]))
    bits = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [twice], gl.float16, False, 2)
    return bits.to(DTYPE, bitcast=True)
