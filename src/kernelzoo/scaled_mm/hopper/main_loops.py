"""The loops in which a consumer warp group multiplies its tokens by both halves of the weights.

FP8 tensor cores keep about 14 bits of an accumulator. So every K step or two has `partial` ones,
which are scaled and added to fp32 totals. That is one piece of PTX, since LLVM would put the adding
off until after the next GEMM, and run out of registers.
"""

from typing import Any

from ...runtime.gluon import constexpr_function, gl, jit
from ...runtime.hopper.gemm_pipeline import WARPGROUP_ROWS, advance
from ...runtime.hopper.layouts import accumulator_layout, row_layout
from ...runtime.hopper.tma_pipeline import new_accumulators, release, update, wait_until_full
from .producer import scale_slot

_OPENING = gl.constexpr(
    "{ .reg .f32 partial<64>, x<8>, w<2>, scale<16>; .reg .b32 start; .reg .b64 a, b;"
)


@constexpr_function
def result_layout(tile: Any) -> Any:
    """Of a half's [tokens, columns] results."""
    half = tile.weight_rows // 2
    return row_layout(half, 16) if tile.weights_left else accumulator_layout(half, 8)


@constexpr_function
def _wgmma(first: int, columns: int, left: str, right: str, adding: bool) -> str:
    """The operands are sums that give an address, in units of 16 bytes."""
    partial = ", ".join(f"partial{first + i}" for i in range(columns // 2))
    shape = f"m64n{columns}k32.f32.e4m3.e4m3"
    return f"""
    add.u32 start, {left}; mov.b64 a, {{start, 0x40000040}};
    add.u32 start, {right}; mov.b64 b, {{start, 0x40000040}};
    wgmma.mma_async.sync.aligned.{shape} {{{partial}}}, a, b, {adding:d}, 1, 1;
    """


@constexpr_function
def _promote(total: int, partial: int, scale: str | None) -> str:
    if scale is None:
        return f"add.f32 ${total}, partial{partial}, ${total};"
    return f"fma.rn.f32 ${total}, partial{partial}, {scale}, ${total};"


@constexpr_function
def _tokens_left_ptx(tile: Any, blocks: bool) -> str:
    """128 columns at a time, which are added while the other warp group has the tensor cores."""
    half = tile.weight_rows // 2
    stage, x, x_scales, slot = (f"${2 * half + place * half // 2}" for place in range(4))
    lines = [_OPENING.value]
    for left in range(0, tile.weight_rows, 128):
        lines.append("wgmma.fence.sync.aligned;")
        for k in range(4 * tile.promote_every):
            offset = k // 4 * tile.stage_bytes // 16 + k % 4 * 2
            weights = f"{stage}, {8 * (tile.tokens + left) + offset}"
            lines.append(_wgmma(0, 128, f"{x}, {offset}", weights, k > 0))
        lines.append("wgmma.commit_group.sync.aligned;")
        if blocks and left == 0:
            lines += [
                f"ld.shared.f32 x0, [{x_scales}]; ld.shared.f32 x1, [{x_scales} + 32];",
                f"ld.shared.v2.f32 {{w0, w1}}, [{slot} + 512];",
                *[f"mul.f32 scale{i}, x{i % 2}, w{i // 2};" for i in range(4)],
            ]
        lines.append("wgmma.wait_group.sync.aligned 0;")
        # A thread's registers go through two columns of a row, then the row that is 8 further.
        for i in range(64):
            scale = f"scale{(left + 2 * i) // half * 2 + i // 2 % 2}"
            lines.append(_promote(left // 2 + i, i, scale if blocks else None))
    return "\n".join([*lines, "}"])


@constexpr_function
def _weights_left_ptx(tile: Any, blocks: bool) -> str:
    count, each, own = tile.weight_rows // 64, tile.tokens // 2, tile.tokens // 4
    stage, _, x_scales, slot = (f"${(2 * count + place) * each}" for place in range(4))
    lines = [_OPENING.value, "wgmma.fence.sync.aligned;"]
    for k in range(4):
        for part in range(count):
            weights = f"{stage}, {8 * (tile.tokens + 64 * part) + 2 * k}"
            lines.append(_wgmma(part * each, tile.tokens, weights, f"{stage}, {2 * k}", k > 0))
    lines.append("wgmma.commit_group.sync.aligned;")
    if blocks:
        lines += [
            f"ld.shared.v2.f32 {{w0, w1}}, [{slot} + 512];",
            *[
                f"ld.shared.v2.f32 {{x{i}, x{i + 1}}}, [{x_scales} + {16 * i}];"
                for i in range(0, own, 2)
            ],
            *[f"mul.f32 scale{i}, x{i % own}, w{i // own};" for i in range(2 * own)],
        ]
    lines.append("wgmma.wait_group.sync.aligned 0;")
    for i in range(count * each):
        scale = f"scale{2 * i // (count * each) * own + i % each // 4 * 2 + i % 2}"
        lines.append(_promote(i, i, scale if blocks else None))
    return "\n".join([*lines, "}"])


@jit
def _run_steps(totals, PTX: gl.constexpr, pipeline, position, steps, token, TILE, WARPGROUP):
    """`token` is that of each of the totals, within the tile.

    It comes from `gl.arange`. With `thread_index` here, ptxas 12.8 stops using uniform registers.
    """
    RUN: gl.constexpr = TILE.promote_every
    for _ in range(0, steps, RUN):
        for later in gl.static_range(RUN):
            wait_until_full(pipeline, (position[0] + later, position[1]), TILE)
        slot = scale_slot(pipeline, position[0], TILE)
        stage = (pipeline & 0x3FFFF) // 16 + position[0] * (TILE.stage_bytes // 16)
        x = stage + 8 * WARPGROUP_ROWS * WARPGROUP
        totals = update(totals, PTX, (stage, x, slot + 4 * token, slot))
        for _later in gl.static_range(RUN):
            position = advance(position[0], position[1], TILE.stages)
            release(pipeline, position[0], gl.to_tensor(True), TILE)
    return totals, position


@jit
def tokens_left(pipeline, position, steps, GEMM, TILE, WARPGROUP: gl.constexpr):
    """For 64 tokens."""
    PTX: gl.constexpr = _tokens_left_ptx(TILE, GEMM.blocks)
    totals = new_accumulators(TILE.weight_rows, TILE.weight_rows // 2, 8)
    token = gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, totals[0].type.layout))[:, None]
    token += WARPGROUP * WARPGROUP_ROWS
    return _run_steps(totals, PTX, pipeline, position, steps, token, TILE, WARPGROUP)


@jit
def weights_left(pipeline, position, steps, GEMM, TILE):
    """For fewer tokens than the left operand must have rows. The results are transposed back."""
    PTX: gl.constexpr = _weights_left_ptx(TILE, GEMM.blocks)
    TOKENS: gl.constexpr = TILE.tokens
    HALF: gl.constexpr = TILE.weight_rows // 2
    totals = new_accumulators(TILE.weight_rows // WARPGROUP_ROWS * TOKENS, TOKENS, 8)
    token = gl.arange(0, TOKENS, gl.SliceLayout(0, totals[0].type.layout))[None, :]
    totals, position = _run_steps(totals, PTX, pipeline, position, steps, token, TILE, 0)
    halves = ()
    for half in gl.static_range(2):
        if HALF == WARPGROUP_ROWS:
            own = totals[half].permute((1, 0))
        else:
            own = gl.join(totals[2 * half], totals[2 * half + 1]).permute((1, 2, 0))
        halves += (gl.convert_layout(own.reshape((TOKENS, HALF)), result_layout(TILE)),)
    return halves, position
