"""The epilogue of `persistent_kernels`, which a consumer warp group runs on its fp32 totals.

A `place` is the first token and channel that the group computed, the first token and channel that
it must store, and the end of its tokens. The up projection's `operands` are its bias and inverse
scale. The down projection's are its bias, then its residual and any gate, each with its stride.
"""

from ...runtime.gluon import constexpr_function, gl, jit
from ...runtime.hopper.gemm_pipeline import WARPGROUP_ROWS
from ...runtime.hopper.layouts import accumulator_layout, row_layout
from ...runtime.pdl import prefetch_lines
from ..formulas import hidden_values, output_values

_FREE_REGISTERS = gl.constexpr(180)
"""Of a thread's 240, those that addresses and the arithmetic on one part leave."""


@constexpr_function
def _edges(tile):
    """Cut the tokens into parts of 32, 16 and 8. `requantized` says why none is padded."""
    return sorted({*range(0, tile.tokens + 1, 32), tile.tokens // 16 * 16, tile.tokens})


@constexpr_function
def part_count(tile):
    return len(_edges(tile)) - 1


@constexpr_function
def _edge(tile, part):
    return _edges(tile)[part]


@constexpr_function
def _parts_to_load(tile, bits, part):
    """How many parts have registers for their residual and gate, once `part` is the next.

    A token's totals and accumulators take one register between them. So do its residual and gate,
    in 32 bits.
    """
    edges = _edges(tile)
    done = edges[max(part, 0)]
    free = _FREE_REGISTERS.value - tile.tokens + done // 2
    return max(part + 1, sum((edge - done) * bits <= 32 * free for edge in edges[1:]))


@constexpr_function
def _layout(pointer):
    return row_layout(WARPGROUP_ROWS.value, pointer.element_ty.primitive_bitwidth)


@jit
def _indices(
    place, part: gl.constexpr, WIDTH: gl.constexpr, TILE: gl.constexpr, LAYOUT: gl.constexpr
):
    """Return a part's tokens and channels, and which of its values to store."""
    top, left, own_token, own_channel, end = place
    TOKENS: gl.constexpr = _edge(TILE, part + 1) - _edge(TILE, part)
    token = top + _edge(TILE, part) + gl.arange(0, TOKENS, gl.SliceLayout(1, LAYOUT))[:, None]
    channel = left + gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(0, LAYOUT))[None, :]
    mask = (token >= own_token) & (token < end) & (channel >= own_channel) & (channel < WIDTH)
    return token.to(gl.int64), channel, mask


@jit
def _vector(ptr, place, WIDTH: gl.constexpr, LAYOUT: gl.constexpr):
    channel = place[1] + gl.arange(0, WARPGROUP_ROWS, LAYOUT)
    return gl.load(ptr + channel, channel < WIDTH)


@jit
def _prefetch(ptr, stride, place, WIDTH: gl.constexpr, TILE: gl.constexpr):
    top, left, _, _, end = place
    for half in gl.static_range((TILE.tokens + 127) // 128):
        token = top + 128 * half + gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
        row = ptr + gl.minimum(token, end - 1).to(gl.int64) * stride
        prefetch_lines(row + gl.minimum(left, WIDTH - 1))


@jit
def load_early(operands, place, WIDTH: gl.constexpr, TILE: gl.constexpr):
    """Return the vectors, and after them the residual and gate of the first few parts."""
    if len(operands) == 2:
        CHANNELS: gl.constexpr = gl.SliceLayout(1, accumulator_layout(8, 8))
        bias = _vector(operands[0], place, WIDTH, CHANNELS)
        return bias[:, None], _vector(operands[1], place, WIDTH, CHANNELS)[:, None]
    else:
        bias = _vector(operands[0], place, WIDTH, gl.SliceLayout(0, _layout(operands[0].dtype)))
        loaded = load_more((bias[None, :],), operands, place, -1, WIDTH, TILE)
        if len(loaded) <= part_count(TILE):
            for i in gl.static_range(1, len(operands), 2):
                _prefetch(operands[i], operands[i + 1], place, WIDTH, TILE)
        return loaded


@jit
def load_more(loaded, operands, place, part: gl.constexpr, WIDTH: gl.constexpr, TILE: gl.constexpr):
    """Fill the registers that the parts before `part` have left."""
    if len(operands) > 2:
        BITS: gl.constexpr = operands[0].dtype.element_ty.primitive_bitwidth
        for later in gl.static_range(len(loaded) - 1, _parts_to_load(TILE, BITS, part)):
            loaded += (_residual_and_gate(operands, place, later, WIDTH, TILE),)
    return loaded


@jit
def _residual_and_gate(
    operands, place, part: gl.constexpr, WIDTH: gl.constexpr, TILE: gl.constexpr
):
    token, channel, mask = _indices(place, part, WIDTH, TILE, _layout(operands[0].dtype))
    residual = gl.load(operands[1] + token * operands[2] + channel, mask)
    if len(operands) == 3:
        return residual, gl.to_tensor(1.0)
    else:
        return residual, gl.load(operands[3] + token * operands[4] + channel, mask)


@jit
def _joined(totals, first: gl.constexpr, end: gl.constexpr):
    if end - first == 8:
        return totals[first // 8]
    else:
        MIDDLE: gl.constexpr = (first + end) // 2
        halves = gl.join(_joined(totals, first, MIDDLE), _joined(totals, MIDDLE, end))
        joined = halves.permute((0, 2, 1)).reshape((WARPGROUP_ROWS, end - first))
        return gl.convert_layout(joined, accumulator_layout(8, 8), assert_trivial=True)


@jit
def epilogue(
    totals, loaded, numbers, out, place, part: gl.constexpr, WIDTH: gl.constexpr, TILE: gl.constexpr
):
    """`numbers` are alpha, and for the up projection the reciprocal of the hidden scale."""
    LAYOUT: gl.constexpr = _layout(out[0].dtype)
    some = _joined(totals, _edge(TILE, part), _edge(TILE, part + 1))
    if len(numbers) == 2:
        values = hidden_values(some, numbers[0], loaded[0], loaded[1], numbers[1], True)
        values = gl.convert_layout(values.permute((1, 0)), LAYOUT)
    else:
        residual, gate = loaded[1 + part]
        some = gl.convert_layout(some.permute((1, 0)), LAYOUT)
        values = output_values(some, numbers[0], loaded[0], gate, residual)
    token, channel, mask = _indices(place, part, WIDTH, TILE, LAYOUT)
    gl.store(out[0] + token * out[1] + channel, values, mask)
