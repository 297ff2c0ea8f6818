"""Gluon kernels of the FP8 feed-forward block on sm_90, for hundreds of tokens and more.

They have the ring, the tiles and the main loop of `runtime.pipeline`. Its epilogue starts from
sums that are rounded to 16 bits, so here a group finishes each tile before it starts the next.
"""

from ..runtime.gluon import constexpr_function, gl, hopper, jit, mbarrier
from ..runtime.group_layouts import in_rows, of_sums
from ..runtime.overlap import await_inputs, prefetch_lines
from ..runtime.pairs import even_and_odd
from ..runtime.pipeline import (
    GROUP_ROWS,
    corner,
    feed,
    multiply,
    new_barriers,
    new_buffers,
    new_grid,
    new_ring,
    release,
    split_columns,
    tile_count,
)
from .formulas import hidden_values, output_values

_PART = gl.constexpr(32)
"""Columns that are finished at a time."""


@constexpr_function
def _of_epilogue(tile, up, bits):
    """The down projection reads whole tiles: 16 bytes at a time, where it has the registers."""
    return in_rows(_PART.value, bits) if tile.early and not up else of_sums(_PART.value, 8)


@constexpr_function
def _at_most(value, most):
    return min(value, most)


@constexpr_function
def _early_parts(tile, bits):
    """How many parts have the registers to load their other operands before the product."""
    return min(tile.channels // _PART.value, 64 // bits) if tile.early else 0


@jit
def _joined(even, odd, like):
    joined = gl.join(even, odd).reshape(like.shape)
    return gl.convert_layout(joined, like.type.layout, assert_trivial=True)


@jit
def _set_aside(sums, high):
    """Move the top 16 bits of each total into `high`, in pairs, and leave the rest in `sums`.

    That empties the tensor cores' short sums without loss, in half the registers of a second sum.
    A pair stands for its odd value unmasked: what the even one adds to that is also subtracted.
    """
    even, odd = even_and_odd(sums)
    even, odd, high = gl.inline_asm_elementwise(
        """{
        .reg .b32 part, even, odd;
        shl.b32 part, $5, 16;
        add.f32 even, $3, part;
        add.f32 odd, $4, $5;
        prmt.b32 $2, even, odd, 0x7632;
        and.b32 part, even, 0xffff0000;
        sub.f32 $0, even, part;
        sub.f32 $1, odd, $2;
        }""",
        "=r,=r,=r,r,r,r",
        [even, odd, high],
        (gl.float32, gl.float32, gl.int32),
        False,
        1,
    )
    return _joined(even, odd, sums), high


@jit
def _totals(sums, high):
    even, odd = even_and_odd(sums)
    even, odd = gl.inline_asm_elementwise(
        """{
        .reg .b32 part;
        shl.b32 part, $4, 16;
        add.f32 $0, $2, part;
        add.f32 $1, $3, $4;
        }""",
        "=r,=r,r,r,r",
        [even, odd, high],
        (gl.float32, gl.float32),
        False,
        1,
    )
    return _joined(even, odd, sums)


@jit
def _product(ring, ahead, position, STEPS: gl.constexpr, TILE: gl.constexpr, GROUP: gl.constexpr):
    """The second group ends each run later, so that one multiplies while the other sets aside."""
    COLUMNS: gl.constexpr = ring[1].shape[1]
    RUN: gl.constexpr = TILE.run
    LAST: gl.constexpr = (STEPS - 1) // RUN * RUN
    stage, phase, turn = position
    sums = gl.zeros((GROUP_ROWS, COLUMNS), gl.float32, of_sums(COLUMNS, 8))
    high = gl.zeros_like(even_and_odd(sums)[0], dtype=gl.int32)
    for first in range(0, LAST, RUN):
        pause, end = first + RUN - GROUP * TILE.lag, first + RUN
        sums, stage, phase = multiply(sums, stage, phase, ring, first, pause, True, GROUP, first)
        if TILE.lag > 0 and GROUP == 0:
            mbarrier.arrive(ahead.index(0))
        elif TILE.lag > 0:
            mbarrier.wait(ahead.index(0), turn)
            sums, stage, phase = multiply(sums, stage, phase, ring, pause, end, True, GROUP, first)
        sums = hopper.warpgroup_mma_wait(0, [sums])
        release(ring, stage, True)
        sums, high = _set_aside(sums, high)
        turn ^= 1
    sums, stage, phase = multiply(sums, stage, phase, ring, LAST, STEPS, True, GROUP, LAST)
    sums = hopper.warpgroup_mma_wait(0, [sums])
    release(ring, stage, True)
    if LAST > 0:
        sums = _totals(sums, high)
    return sums, (stage, phase, turn)


@jit
def _indices(place, part: gl.constexpr, WIDTH: gl.constexpr, LAYOUT: gl.constexpr):
    """Return a part's tokens and channels, which channels exist, and which values to store.

    A group that moved back to end on the last token leaves the earlier ones to their own group.
    """
    top, own, left = place
    token = top + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    channel = left + part * _PART + gl.arange(0, _PART, gl.SliceLayout(0, LAYOUT))[None, :]
    return token.to(gl.int64), channel, channel < WIDTH, (token >= own) & (channel < WIDTH)


@jit
def _store(ptr, stride, values, place, part: gl.constexpr, WIDTH: gl.constexpr):
    LAYOUT: gl.constexpr = in_rows(_PART, values.dtype.primitive_bitwidth)
    token, channel, _, mask = _indices(place, part, WIDTH, LAYOUT)
    gl.store(ptr + token * stride + channel, gl.convert_layout(values, LAYOUT), mask)


@jit
def _load(
    operands, place, part: gl.constexpr, WIDTH: gl.constexpr, UP: gl.constexpr, LAYOUT: gl.constexpr
):
    token, channel, exists, mask = _indices(place, part, WIDTH, LAYOUT)
    bias = gl.load(operands[0] + channel, exists)
    if UP:
        return bias, gl.load(operands[1] + channel, exists)
    else:
        residual = gl.load(operands[1] + token * operands[2] + channel, mask)
        if len(operands) == 3:
            return bias, gl.to_tensor(1.0), residual
        else:
            return bias, gl.load(operands[3] + token * operands[4] + channel, mask), residual


@jit
def _prefetch(ptr, stride, place, COLUMNS: gl.constexpr, WIDTH: gl.constexpr):
    top, _, left = place
    LINE: gl.constexpr = 1024 // ptr.dtype.element_ty.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [16, 2], [4, 1], [1, 0])
    token = top + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    line = gl.arange(0, COLUMNS // LINE, gl.SliceLayout(0, LAYOUT))[None, :]
    prefetch_lines(ptr + token.to(gl.int64) * stride + gl.minimum(left + line * LINE, WIDTH - 1))


@jit
def _work(
    ring,
    ahead,
    grid,
    rows,
    operands,
    numbers,
    out,
    WIDTH: gl.constexpr,
    STEPS: gl.constexpr,
    TILE: gl.constexpr,
    UP: gl.constexpr,
    GROUP: gl.constexpr,
):
    COLUMNS: gl.constexpr = ring[1].shape[1]
    PARTS: gl.constexpr = COLUMNS // _PART
    BITS: gl.constexpr = operands[0].dtype.element_ty.primitive_bitwidth
    EARLY: gl.constexpr = _early_parts(TILE, BITS)
    LAYOUT: gl.constexpr = _of_epilogue(TILE, UP, BITS)
    position = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    for tile in range(gl.program_id(0), tile_count(grid), gl.num_programs(0)):
        own, left = corner(tile, (grid[0], grid[1], grid[2], grid[3], rows), GROUP)
        place = gl.minimum(own, grid[4]), own, left // 16 * 16
        if not UP and EARLY < PARTS:
            for i in gl.static_range(1, len(operands), 2):
                _prefetch(operands[i], operands[i + 1], place, COLUMNS, WIDTH)
        loaded = ()
        for part in gl.static_range(EARLY):
            loaded += (_load(operands, place, part, WIDTH, UP, LAYOUT),)
        sums, position = _product(ring, ahead, position, STEPS, TILE, GROUP)
        parts = split_columns(sums, PARTS)
        for part in gl.static_range(PARTS):
            # Each store has a barrier, which loads do not pass. So they go a part or two ahead.
            for later in gl.static_range(len(loaded), _at_most(part + 1 + 32 // BITS, PARTS)):
                loaded += (_load(operands, place, later, WIDTH, UP, LAYOUT),)
            some, others = gl.convert_layout(parts[part], LAYOUT), loaded[part]
            if UP:
                values = hidden_values(some, numbers[0], others[0], others[1], numbers[1], True)
            else:
                values = output_values(some, numbers[0], others[0], others[1], others[2])
            _store(out[0], out[1], values, place, part, WIDTH)


@jit
def _run(x_desc, weight_desc, rows, operands, numbers, out, DEPTH, WIDTH, TILE, UP, OVERLAP):
    COLUMNS: gl.constexpr = weight_desc.block_shape[0]
    STEP: gl.constexpr = weight_desc.block_shape[1]
    STEPS: gl.constexpr = (DEPTH + STEP - 1) // STEP
    weight_buffers = new_buffers(weight_desc, TILE.stages)
    ring = new_ring(x_desc, weight_buffers)
    # No barrier may go unused; `moe.hopper_kernels` says why.
    ahead = new_barriers(1, 1) if TILE.lag > 0 and TILE.run < STEPS else ring[2]
    grid = new_grid(rows, WIDTH, COLUMNS, TILE.band, REPEAT=True)
    await_inputs(OVERLAP)
    gl.warp_specialize(
        [
            (_work, (ring, ahead, grid, rows, operands, numbers, out, WIDTH, STEPS, TILE, UP, 0)),
            (_work, (ring, ahead, grid, rows, operands, numbers, out, WIDTH, STEPS, TILE, UP, 1)),
            (feed, (x_desc, (weight_desc,), weight_buffers, ring, grid, True, STEPS)),
        ],
        [4, 1],
        [240, 24],
    )


@jit(do_not_specialize=["rows"])
def fp8_up_persistent(
    x_desc,
    weight_desc,
    bias_ptr,
    inverse_ptr,
    hidden_ptr,
    alpha,
    reciprocal,
    rows,
    DEPTH: gl.constexpr,
    WIDTH: gl.constexpr,
    TILE: gl.constexpr,
    OVERLAP: gl.constexpr,
):
    operands, numbers, out = (bias_ptr, inverse_ptr), (alpha, reciprocal), (hidden_ptr, WIDTH)
    _run(x_desc, weight_desc, rows, operands, numbers, out, DEPTH, WIDTH, TILE, True, OVERLAP)


@jit(do_not_specialize=["rows"])
def fp8_down_persistent(
    hidden_desc,
    weight_desc,
    bias_ptr,
    gate_ptr,
    residual_ptr,
    out_ptr,
    alpha,
    rows,
    gate_stride: gl.constexpr,
    residual_stride: gl.constexpr,
    out_stride: gl.constexpr,
    DEPTH: gl.constexpr,
    WIDTH: gl.constexpr,
    TILE: gl.constexpr,
    OVERLAP: gl.constexpr,
):
    if gate_ptr is None:
        operands = bias_ptr, residual_ptr, residual_stride
    else:
        operands = bias_ptr, residual_ptr, residual_stride, gate_ptr, gate_stride
    out = out_ptr, out_stride
    _run(
        hidden_desc, weight_desc, rows, operands, (alpha,), out, DEPTH, WIDTH, TILE, False, OVERLAP
    )
