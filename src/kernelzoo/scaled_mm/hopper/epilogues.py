"""What the persistent kernels do with a tile's accumulators.

An epilogue takes those of both halves of the weights, the kernel's `outputs`, and the experts' kind
of `work`. In the place of their expert, that has the split of K.
"""

from ...fp8.formulas import finite_abs, scale_for
from ...mlp.activations import gated
from ...moe.formulas import SCALE_BLOCK
from ...moe.hopper.epilogues import store_tile
from ...runtime.gluon import gl, jit
from ...runtime.hopper.pairs import halves, packed, paired, widened
from ..formulas import quantized, scale_stride


@jit
def activate(acc, outputs, work, rows, DTYPE, GEMM):
    """Given `scale_ptr`, the tile's columns are one group, and are quantised."""
    hidden_ptr, scale_ptr = outputs
    _, first, count, left = work
    ACTIVATION: gl.constexpr = GEMM.activation
    # In pairs, since rounding one value takes the same slow unit as the exponential.
    gate, up = widened(packed(acc[0], DTYPE), DTYPE), halves(packed(acc[1], DTYPE), DTYPE)
    hidden = gated(gate, up, ACTIVATION)
    if scale_ptr is not None:
        hidden = widened(paired(hidden), DTYPE)
        scale = scale_for(gl.max(finite_abs(hidden), 1), INLINE=True)
        row = gl.arange(0, hidden.shape[0], scale.type.layout)
        scale_ptr += left // SCALE_BLOCK * scale_stride(rows) + first
        gl.store(scale_ptr + row, scale, row < count)
        hidden = quantized(hidden, scale[:, None], True)
    store_tile(hidden_ptr, hidden, work, left, GEMM.width, GEMM.width)


@jit
def add_bias(acc, outputs, work, rows, DTYPE, GEMM):
    """Each split of K has a matrix of its own in fp32, and the first has the bias."""
    out_ptr, bias_ptr = outputs
    split, first, count, _ = work
    LAYOUT: gl.constexpr = acc[0].type.layout
    for half in gl.static_range(2):
        values, left = acc[half], work[3] + half * acc[0].shape[1]
        column = left + gl.arange(0, values.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
        if bias_ptr is not None:
            end = gl.where(split == 0, GEMM.width, 0)
            values += gl.load(bias_ptr + column, column < end, 0.0).to(gl.float32)
        if out_ptr.dtype.element_ty == DTYPE:
            store_tile(out_ptr, values.to(DTYPE), work, left, GEMM.width, GEMM.width)
        else:  # In fp32, four threads' values fill a sector as they are.
            row = gl.arange(0, values.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
            corner = out_ptr + (split.to(gl.int64) * rows + first) * GEMM.width
            gl.store(
                corner + row * GEMM.width + column, values, (row < count) & (column < GEMM.width)
            )
