"""The rotary embedding kernel, which is also its own transpose."""

import triton
import triton.language as tl

from ..runtime.pdl import gdc_wait


@triton.jit
def _rotate(
    ptr,
    out_ptr,
    head_stride,
    first_head,
    tables,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    REST: tl.constexpr,
    BACKWARD: tl.constexpr,
):
    head = first_head + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    mask = (head < HEADS) & (column < HALF)
    ptr += head.to(tl.int64) * (head_stride // ALIGN) * ALIGN
    if REST:
        unrotated = 2 * HALF + tl.arange(0, REST)[None, :]
        inside = (head < HEADS) & (unrotated < WIDTH)
        values = tl.load(ptr + unrotated, inside).to(tl.float32)
        tl.store(out_ptr + head * WIDTH + unrotated, values, inside)
    ptr += column
    low, high = tl.load(ptr, mask).to(tl.float32), tl.load(ptr + HALF, mask).to(tl.float32)
    cos_ptr, sin_ptr = tables
    column = tl.broadcast_to(column, (ROWS, BLOCK))
    cos_low = tl.load(cos_ptr + column, mask).to(tl.float32)
    cos_high = tl.load(cos_ptr + HALF + column, mask).to(tl.float32)
    sin_low = tl.load(sin_ptr + column, mask).to(tl.float32)
    sin_high = tl.load(sin_ptr + HALF + column, mask).to(tl.float32)
    if BACKWARD:
        sin_low, sin_high = -sin_high, -sin_low
    out_ptr += head * WIDTH + column
    tl.store(out_ptr, low * cos_low - high * sin_low, mask)
    tl.store(out_ptr + HALF, high * cos_high + low * sin_high, mask)


@triton.jit
def _token(ptr, batch, batch_stride, position, position_stride, ALIGN: tl.constexpr):
    return ptr + (batch * (batch_stride // ALIGN) + position * (position_stride // ALIGN)) * ALIGN


@triton.jit
def rope(
    q_ptr,
    k_ptr,
    cos_ptr,
    sin_ptr,
    q_out_ptr,
    k_out_ptr,
    positions,
    q_batch_stride,
    q_head_stride,
    q_position_stride,
    k_batch_stride,
    k_head_stride,
    k_position_stride,
    cos_batch_stride,
    cos_position_stride,
    sin_batch_stride,
    sin_position_stride,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    REST: tl.constexpr,
    BACKWARD: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program rotates ROWS heads of one token's queries or keys. Outputs are token-major.

    The first 2 * HALF columns of a head are rotated. The others fit in REST, and are copied.
    """
    Q_TILES: tl.constexpr = (Q_HEADS + ROWS - 1) // ROWS
    TILES: tl.constexpr = Q_TILES + (K_HEADS + ROWS - 1) // ROWS
    token, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    batch, position = (token // positions).to(tl.int64), (token % positions).to(tl.int64)
    tables = (
        _token(cos_ptr, batch, cos_batch_stride, position, cos_position_stride, ALIGN),
        _token(sin_ptr, batch, sin_batch_stride, position, sin_position_stride, ALIGN),
    )
    head_start = token.to(tl.int64) * WIDTH
    gdc_wait(PDL)
    if tile < Q_TILES:
        q = _token(q_ptr, batch, q_batch_stride, position, q_position_stride, ALIGN)
        q_out, first = q_out_ptr + head_start * Q_HEADS, tile * ROWS
        _rotate(
            q,
            q_out,
            q_head_stride,
            first,
            tables,
            Q_HEADS,
            WIDTH,
            HALF,
            ALIGN,
            ROWS,
            BLOCK,
            REST,
            BACKWARD,
        )
    else:
        k = _token(k_ptr, batch, k_batch_stride, position, k_position_stride, ALIGN)
        k_out, first = k_out_ptr + head_start * K_HEADS, (tile - Q_TILES) * ROWS
        _rotate(
            k,
            k_out,
            k_head_stride,
            first,
            tables,
            K_HEADS,
            WIDTH,
            HALF,
            ALIGN,
            ROWS,
            BLOCK,
            REST,
            BACKWARD,
        )
