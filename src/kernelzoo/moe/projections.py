"""Bound launches of the two GEMMs, with the quantisation between them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..fp8.arguments import FP8
from ..fp8.quantize_launch import Rows
from ..runtime.architectures import specialized
from ..runtime.device import Device
from ..runtime.dispatch import empty
from ..runtime.launcher import Launch
from ..runtime.sizes import ceil_div
from . import kernels, launch, tiles
from .formats import GROUP, Weights
from .launch import Router, Routing
from .specs import Gemm, Streamed, Tile
from .tiles import Load

Project = Callable[[Tensor, Tensor | None, Weights, Routing, Tensor | None], Tensor]
"""From x and its scales to each row's result. The last tensor takes the gate and up values."""


def gemms(x_stride: int, x_scale: Tensor | None, weights: Weights) -> tuple[Gemm, Gemm]:
    experts, hidden, width = weights.w2.shape
    first, second = ((w.stride(0), w.stride(1), w.stride(2)) for w in (weights.w1, weights.w2))
    up = Gemm(hidden, width, weights.activation, experts, x_stride, *first)
    up = replace(up, limit=weights.limit, interleaved=weights.interleaved)
    down = Gemm(width, hidden, "", experts, width, *second)
    if x_scale is None:
        return up, down
    per_row = {"tensor": 0, "token": 1, "group": ceil_div(width, GROUP)}[weights.scaling]
    return (
        _scaled(up, x_scale.shape[-1] if x_scale.dim() else 0, weights.w1_scale, weights.scaling),
        _scaled(down, per_row, weights.w2_scale, weights.scaling),
    )


def _scaled(gemm: Gemm, x_scale_stride: int, scale: Any, scaling: str) -> Gemm:
    steps = [
        step if size > 1 else 0 for size, step in zip(scale.shape, scale.stride(), strict=True)
    ]
    expert, row, k = (*steps, 0, 0)[:3]
    return replace(
        gemm,
        x_scale_stride=x_scale_stride,
        expert_scale_stride=expert,
        row_scale_stride=row,
        k_scale_stride=k,
        blocks=scaling == "group",
    )


def pick_tiles(
    device: Device,
    load: Load,
    gemms: tuple[Gemm, Gemm],
    x: Tensor,
    weights: Weights,
    dtype: torch.dtype,
) -> tuple[Tile, Tile]:
    """Return the tiles of the up and down projections."""
    # With one row an expert, every GPU is bound by streaming the weights.
    own = specialized(device, __package__) if load.rows_per_expert > 1 else None
    found: tuple[Tile, Tile] | None = own and own.pick_tiles(device, load, gemms, x, weights, dtype)
    return found or tiles.projections(device, load, *gemms)


def bind(
    device: Device,
    router: Router,
    specs: tuple[Gemm, Gemm],
    chosen: tuple[Tile, Tile],
    weights: Weights,
    dtype: torch.dtype,
) -> Project:
    place, scaling = weights.w1.device, weights.scaling
    if weights.a2_scale is not None:
        scaling = "static"
    shape = (router.rows, specs[0].width)
    fused = not isinstance(chosen[0], Streamed) and scaling in ("static", "group")
    first = _up(device, router, specs[0], chosen[0], weights.w1.dtype, dtype)
    second = down(device, router, specs[1], chosen[1], weights.w2.dtype)
    new_hidden = empty(shape, FP8 if fused else dtype, place)
    new_scale = empty((router.rows, ceil_div(shape[1], GROUP)), torch.float32, place)
    new_result = empty((router.rows, specs[1].width), dtype, place)
    quantize = None
    if scaling and not fused:
        quantize = launch.quantizer(device, Rows(place, shape, capacity=router.capacity), scaling)

    def run(
        x: Tensor, x_scale: Tensor | None, weights: Weights, routing: Routing, kept: Tensor | None
    ) -> Tensor:
        hidden, scale = new_hidden(), weights.a2_scale
        if fused and scale is None:
            scale = new_scale()
        operands = weights.w1, weights.w1_scale, x, x_scale, weights.w1_bias
        first(operands, (hidden, kept), scale if fused else None, routing)
        if quantize:
            hidden, scale = quantize(hidden, scale, routing.counts)
        result: Tensor = new_result()
        second((weights.w2, weights.w2_scale, hidden, scale, weights.w2_bias), result, routing)
        return result

    return run


def _up(
    device: Device, router: Router, gemm: Gemm, tile: Tile, given: torch.dtype, dtype: torch.dtype
) -> Callable[..., None]:
    work = router.most_tiles * ceil_div(gemm.width, tile.weight_rows // 2)
    if not isinstance(tile, Streamed):
        bound: Callable[..., None] = specialized(device, __package__).up(
            device, work, gemm, tile, given, dtype
        )
        return bound
    constants: dict[str, Any] = {"GEMM": gemm, "TILE": tile}
    run = Launch(
        kernels.moe_up, (work,), device, warps=tile.warps, **router.constants, **constants
    ).run
    return lambda operands, outputs, scale, r: run(
        *operands, *outputs, r.table, r.tokens, r.ids, r.expert_map, r.positions
    )


def down(
    device: Device, router: Router, gemm: Gemm, tile: Tile, given: torch.dtype
) -> Callable[..., None]:
    """The weights have the dtype `given`."""
    work = router.most_tiles * ceil_div(gemm.width, tile.weight_rows)
    if not isinstance(tile, Streamed):
        bound: Callable[..., None] = specialized(device, __package__).down(
            device, work, gemm, tile, given
        )
        return bound
    constants: dict[str, Any] = {"GEMM": gemm, "TILE": tile}
    constants |= {name: router.constants[name] for name in ("slots", "GLOBAL")}
    run = Launch(kernels.moe_down, (work,), device, warps=tile.warps, **constants).run
    return lambda operands, result, r: run(*operands, result, r.table, r.ids, r.expert_map)
