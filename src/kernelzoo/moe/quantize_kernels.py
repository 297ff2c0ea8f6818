"""Kernels that quantise activations, and skip the rows that routing left unused.

A unit is a SEGMENT of a row, and a program takes UNITS of them, in steps of BLOCK columns. Given
`counts_ptr`, the rows are in batches of `capacity`, of which only the first `counts` are in use.
"""

import triton
import triton.language as tl

from ..fp8.formulas import finite_sizes, fp8_bits, quotient, scale_for
from ..runtime.overlap import await_inputs


@triton.jit
def _units(program, counts_ptr, rows, capacity, SPEC: tl.constexpr):
    """Return a program's units, with their rows, first columns and whether they are in use."""
    ACROSS: tl.constexpr = (SPEC.width + SPEC.segment - 1) // SPEC.segment
    unit = tl.cast(program, tl.int64) * SPEC.units + tl.arange(0, SPEC.units)[:, None]
    row = (unit // ACROSS).to(tl.int32)
    used = row < rows
    if counts_ptr is not None:
        used = used & (row % capacity < tl.load(counts_ptr + row // capacity, used, 0))
    return unit, row.to(tl.int64), unit % ACROSS * SPEC.segment, used


@triton.jit
def _load(x_ptr, units, start, SPEC: tl.constexpr):
    _, row, left, used = units
    column = left + start + tl.arange(0, SPEC.block)[None, :]
    mask = used & (column < SPEC.width)
    return tl.load(x_ptr + row * SPEC.stride + column, mask, 0.0).to(tl.float32), column, mask


@triton.jit
def _largest(x_ptr, counts_ptr, rows, capacity, first, end, step, SPEC: tl.constexpr):
    sizes = tl.full((SPEC.units, SPEC.block), 0, tl.float32)
    for program in range(first, end, step):
        units = _units(program, counts_ptr, rows, capacity, SPEC)
        sizes = tl.maximum(sizes, finite_sizes(_load(x_ptr, units, 0, SPEC)[0]))
    return tl.max(sizes)


@triton.jit(do_not_specialize=["rows", "capacity", "shares"])
def moe_maxima(
    x_ptr, counts_ptr, maxima_ptr, rows, capacity, shares, SPEC: tl.constexpr, OVERLAP: tl.constexpr
):
    """Each program finds the largest finite size in some of the quantising programs' `shares`."""
    await_inputs(OVERLAP)
    first, step = tl.program_id(0), tl.num_programs(0)
    largest = _largest(x_ptr, counts_ptr, rows, capacity, first, shares, step, SPEC)
    tl.store(maxima_ptr + first, largest)


@triton.jit(do_not_specialize=["rows", "capacity", "maxima"])
def moe_quantize(
    x_ptr,
    counts_ptr,
    maxima_ptr,
    bits_ptr,
    scale_ptr,
    rows,
    capacity,
    maxima,
    SPEC: tl.constexpr,
    NATIVE: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """A "static" scale is read, and others are written.

    For a "tensor" without `maxima_ptr`, each program finds the largest size in all of x itself.
    """
    await_inputs(OVERLAP)
    # Backwards, since the end of x is what the kernel before has left in L2.
    units = _units(tl.num_programs(0) - 1 - tl.program_id(0), counts_ptr, rows, capacity, SPEC)
    unit, row, _, used = units
    x, column, mask = _load(x_ptr, units, 0, SPEC)
    if SPEC.scaling == "static":
        scale = tl.load(scale_ptr)
    elif SPEC.scaling == "tensor":
        if maxima_ptr is None:
            largest = _largest(x_ptr, counts_ptr, rows, capacity, 0, tl.num_programs(0), 1, SPEC)
        else:
            each = tl.arange(0, SPEC.most_maxima)
            largest = tl.max(tl.load(maxima_ptr + each, each < maxima, 0.0))
        scale = scale_for(largest)
        tl.store(scale_ptr, scale, tl.program_id(0) == 0)
    else:
        sizes = finite_sizes(x)
        for start in range(SPEC.block, SPEC.segment, SPEC.block):
            sizes = tl.maximum(sizes, finite_sizes(_load(x_ptr, units, start, SPEC)[0]))
        scale = scale_for(tl.max(sizes, 1, keep_dims=True))
        tl.store(scale_ptr + unit, scale, used)
    bits_ptr += row * SPEC.width
    tl.store(bits_ptr + column, _bits(x, scale, bits_ptr, NATIVE), mask)
    for start in range(SPEC.block, SPEC.segment, SPEC.block):
        x, column, mask = _load(x_ptr, units, start, SPEC)
        tl.store(bits_ptr + column, _bits(x, scale, bits_ptr, NATIVE), mask)


@triton.jit
def _bits(x, scale, bits_ptr, NATIVE: tl.constexpr):
    return fp8_bits(quotient(x, scale, NATIVE), NATIVE).to(bits_ptr.dtype.element_ty, bitcast=True)
