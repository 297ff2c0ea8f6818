"""What the persistent kernels do with a tile's accumulators.

An epilogue takes those of both halves of the weights, the kernel's `outputs`, and its `work`: the
expert, the first row, the number of rows and the first column.
"""

from ...fp8.formulas import finite_abs, fp8_bits, quotient, scale_for
from ...runtime.gluon import gl, jit
from ...runtime.hopper.gemm_pipeline import WARPGROUP_ROWS, split_columns
from ...runtime.hopper.layouts import row_layout
from ...runtime.hopper.pairs import even_and_odd, halves, paired
from ...runtime.pdl import scheduling_barrier
from ..formulas import SCALE_BLOCK
from ..gating import gating_gradients, hidden_values
from .producer import second_half

TERM_COLUMNS = gl.constexpr(64)
"""`differentiate` stores a term of a router weight's gradient for each so many columns."""


@jit
def _in_rows(values, EACH: gl.constexpr = 16):
    """Each thread gets so many bytes of a row. With 8, that is its share of interleaved values."""
    BITS: gl.constexpr = values.dtype.primitive_bitwidth
    return gl.convert_layout(values, row_layout(values.shape[1], BITS, EACH))


@jit
def _indices(COUNT: gl.constexpr, LAYOUT: gl.constexpr):
    """Opaque, or the offsets made from them would hold registers throughout the main loop."""
    indices = (gl.arange(0, COUNT, LAYOUT),)
    return gl.inline_asm_elementwise("mov.u32 $0, $1;", "=r,r", indices, gl.int32, False, 1)


@jit
def _pointers(ptr, ROWS, COLUMNS, work, left, WIDTH, STRIDE, EACH: gl.constexpr = 16):
    """Point to the work's rows of a matrix, and mask those that exist."""
    LAYOUT: gl.constexpr = row_layout(COLUMNS, ptr.dtype.element_ty.primitive_bitwidth, EACH)
    row = _indices(ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    left = left // 16 * 16  # As it is already, but Triton must see that to widen the accesses.
    corner = ptr + work[1].to(gl.int64) * STRIDE + left
    return corner + row * STRIDE + column, (row < work[2]) & (column < WIDTH - left)


@jit
def store_tile(ptr, values, work, left, WIDTH, STRIDE, EACH: gl.constexpr = 16):
    ROWS: gl.constexpr = values.shape[0]
    pointers, mask = _pointers(ptr, ROWS, values.shape[1], work, left, WIDTH, STRIDE, EACH)
    gl.store(pointers, _in_rows(values, EACH), mask)


@jit
def _rounded(acc, bias_ptr, expert, left, DTYPE, GEMM):
    """`left` counts the weights' rows."""
    if bias_ptr is not None:
        column = left + gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))
        biases = bias_ptr + expert.to(gl.int64) * GEMM.weight_count + column
        acc += gl.load(biases, column < GEMM.weight_count, 0.0).to(gl.float32)[None, :]
    return acc.to(DTYPE)


@jit
def _quantized(hidden, scale_ptr, work, GEMM: gl.constexpr):
    """With blocks, a tile's columns are one group and its scales are written. Else one is read."""
    _, first, count, left = work
    hidden = hidden.to(gl.float32)
    if GEMM.blocks:
        scale = scale_for(gl.max(finite_abs(hidden), 1), INLINE=True)
        row = gl.arange(0, WARPGROUP_ROWS, scale.type.layout)
        group = (first + row).to(gl.int64) * (GEMM.width // SCALE_BLOCK) + left // SCALE_BLOCK
        gl.store(scale_ptr + group, scale, row < count)
        scale = scale[:, None]
    else:
        scale = gl.load(scale_ptr)
    return fp8_bits(quotient(hidden, scale, True), True).to(gl.float8e4nv, bitcast=True)


@jit
def activate(acc, outputs, work, DTYPE, GEMM, TILE):
    """Store the hidden values, and both projections if they are to be kept."""
    projected_ptr, hidden_ptr, scale_ptr, bias_ptr = outputs
    N: gl.constexpr = GEMM.width
    starts = work[3], second_half(work[3], GEMM, TILE)
    if GEMM.interleaved:
        for half in gl.static_range(2):
            both = _in_rows(_rounded(acc[half], bias_ptr, work[0], starts[half], DTYPE, GEMM))
            if projected_ptr is not None:
                store_tile(projected_ptr, both, work, starts[half], 2 * N, 2 * N)
            gate, up = even_and_odd(both)
            store_tile(hidden_ptr, hidden_values(gate, up, GEMM), work, starts[half] // 2, N, N, 8)
    else:
        gate = _rounded(acc[0], bias_ptr, work[0], starts[0], DTYPE, GEMM)
        up = _rounded(acc[1], bias_ptr, work[0], starts[1], DTYPE, GEMM)
        if projected_ptr is not None:
            gate, up = _in_rows(gate), _in_rows(up)
            store_tile(projected_ptr, gate, work, work[3], N, 2 * N)
            store_tile(projected_ptr + N, up, work, work[3], N, 2 * N)
        hidden = hidden_values(gate, up, GEMM)
        if scale_ptr is not None:
            hidden = _quantized(hidden, scale_ptr, work, GEMM)
        store_tile(hidden_ptr, hidden, work, work[3], N, N)


@jit
def store_rows(acc, outputs, work, DTYPE, GEMM, TILE):
    out_ptr, bias_ptr = outputs
    starts = work[3], second_half(work[3], GEMM, TILE)
    for half in gl.static_range(2):
        values = _rounded(acc[half], bias_ptr, work[0], starts[half], DTYPE, GEMM)
        store_tile(out_ptr, values, work, starts[half], GEMM.width, GEMM.width)


@jit
def _load_projected(ptr, ROWS, work, left, GEMM):
    """Return pairs of values, in int32. Where there are none, it holds anything."""
    N: gl.constexpr = GEMM.width
    if GEMM.interleaved:
        pointers, mask = _pointers(ptr, ROWS, 2 * TERM_COLUMNS, work, 2 * left, 2 * N, 2 * N)
        return (paired(gl.load(pointers, mask)),)
    else:
        pointers, mask = _pointers(ptr, ROWS, TERM_COLUMNS, work, left, N, 2 * N)
        return paired(gl.load(pointers, mask)), paired(gl.load(pointers + N, mask))


@jit
def _differentiate_part(grad, weight, projected, outputs, work, left, DTYPE, GEMM):
    _, _, out_ptr, weighted_ptr, terms_ptr = outputs
    N: gl.constexpr = GEMM.width
    EACH: gl.constexpr = 8 if GEMM.interleaved else 16
    if GEMM.interleaved:
        gate, up = even_and_odd(halves(projected[0], DTYPE))
    else:
        gate, up = halves(projected[0], DTYPE), halves(projected[1], DTYPE)
    grad, gate, up = _in_rows(halves(grad, DTYPE), EACH), _in_rows(gate, EACH), _in_rows(up, EACH)
    grad_gate, grad_up, weighted, terms = gating_gradients(grad, weight[:, None], gate, up, GEMM)
    if GEMM.interleaved:
        both = gl.join(grad_gate, grad_up).reshape((grad.shape[0], 2 * TERM_COLUMNS))
        store_tile(out_ptr, both, work, 2 * left, 2 * N, 2 * N)
    else:
        store_tile(out_ptr, grad_gate, work, left, N, 2 * N)
        store_tile(out_ptr + N, grad_up, work, left, N, 2 * N)
    if weighted_ptr is not None:
        store_tile(weighted_ptr, weighted, work, left, N, N, EACH)
    if N % TERM_COLUMNS != 0:  # Past the end, the terms hold anything.
        column = gl.arange(0, TERM_COLUMNS, gl.SliceLayout(0, terms.type.layout))
        terms = gl.where(column[None, :] < N - left, terms, 0.0)
    TERMS: gl.constexpr = (N + TERM_COLUMNS - 1) // TERM_COLUMNS
    LAYOUT: gl.constexpr = weight.type.layout
    row = _indices(grad.shape[0], LAYOUT)
    corner = terms_ptr + work[1].to(gl.int64) * TERMS + left // TERM_COLUMNS
    gl.store(corner + row * TERMS, gl.sum(terms, 1), row < work[2])


@jit
def differentiate(acc, outputs, work, DTYPE, GEMM, TILE):
    """Store all of `gating_gradients`, in parts. Each part's inputs are loaded one part ahead.

    The parts rotate through the same registers, since the code is too long to unroll.
    """
    ROWS: gl.constexpr = acc[0].shape[0]
    PARTS: gl.constexpr = acc[0].shape[1] // TERM_COLUMNS
    EACH: gl.constexpr = 8 if GEMM.interleaved else 16
    projected_ptr, row_weights_ptr = outputs[0], outputs[1]
    row = _indices(ROWS, gl.SliceLayout(1, row_layout(TERM_COLUMNS, 16, EACH)))
    weight = gl.load(row_weights_ptr + work[1] + row, row < work[2], 0.0)
    projected = _load_projected(projected_ptr, ROWS, work, work[3], GEMM)
    parts = split_columns(acc[0].to(DTYPE), PARTS) + split_columns(acc[1].to(DTYPE), PARTS)
    grads = (paired(_in_rows(parts[0], EACH)),)
    for i in gl.static_range(1, 2 * PARTS):
        grads += (paired(_in_rows(parts[i], EACH)),)
    STEP: gl.constexpr = TILE.weight_rows // (2 * PARTS)
    end = gl.minimum(work[3] + TILE.weight_rows, GEMM.width)
    for left in range(work[3], end, STEP):
        rest = work[0], work[1], gl.where(left + STEP < end, work[2], 0)
        later = _load_projected(projected_ptr, ROWS, rest, left + STEP, GEMM)
        scheduling_barrier()
        _differentiate_part(grads[0], weight, projected, outputs, work, left, DTYPE, GEMM)
        grads, projected = grads[1:] + grads[-1:], later
