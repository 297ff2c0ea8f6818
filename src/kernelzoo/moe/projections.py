"""Bound launches of the two products, with the quantisation between them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..fp8.arguments import FP8
from ..runtime.descriptors import DescribedLaunch, matrix
from ..runtime.device import Device
from ..runtime.dispatch import empty
from ..runtime.gluon import gl
from ..runtime.launcher import Launch
from ..runtime.sizes import ceil_div
from . import hopper_kernels, kernels, launch
from .formats import GROUP, Weights
from .launch import Router, Routing
from .specs import Persistent, Product, Tile

Project = Callable[[Tensor, Tensor | None, Weights, Routing], Tensor]
"""From x and its scales to each row's result."""

_STEP_BYTES = 128


def products(x_stride: int, x_scale: Tensor | None, weights: Weights) -> tuple[Product, Product]:
    experts, hidden, width = weights.w2.shape
    first, second = ((w.stride(0), w.stride(1), w.stride(2)) for w in (weights.w1, weights.w2))
    up = Product(hidden, width, weights.activation, experts, x_stride, *first)
    down = Product(width, hidden, "", experts, width, *second)
    if x_scale is None:
        return up, down
    per_row = {"tensor": 0, "token": 1, "group": ceil_div(width, GROUP)}[weights.scaling]
    return (
        _scaled(up, x_scale.shape[-1] if x_scale.dim() else 0, weights.w1_scale, weights.scaling),
        _scaled(down, per_row, weights.w2_scale, weights.scaling),
    )


def _scaled(product: Product, x_scale_stride: int, scale: Any, scaling: str) -> Product:
    steps = [
        step if size > 1 else 0 for size, step in zip(scale.shape, scale.stride(), strict=True)
    ]
    expert, row, depth = (*steps, 0, 0)[:3]
    return replace(
        product,
        x_scale_stride=x_scale_stride,
        expert_scale_stride=expert,
        row_scale_stride=row,
        depth_scale_stride=depth,
        blocks=scaling == "group",
    )


def can_persist(device: Device, x: Tensor, weights: Weights, dtype: torch.dtype) -> bool:
    """Whether the Gluon kernels can take these: TMA sees all experts' weights as one matrix."""
    matrices, width = (weights.w1, weights.w2), weights.w2.shape[2]
    return (
        device.warp_groups
        and dtype.itemsize == 2
        and all(w.stride(2) == 1 and w.stride(0) == w.shape[1] * w.stride(1) for w in matrices)
        and all(w.stride(1) > 0 and w.shape[0] * w.shape[1] < 2**31 for w in matrices)
        and all(t.data_ptr() % 16 == 0 for t in (x, *matrices))
        and all(t.stride(-2) * t.element_size() % 16 == 0 for t in (x, *matrices))
        and x.shape[-1] % 16 == 0
        and width % (GROUP if weights.scaling == "group" else 16) == 0
    )


def bind(
    device: Device,
    router: Router,
    specs: tuple[Product, Product],
    tiles: tuple[Tile, Tile],
    weights: Weights,
    dtype: torch.dtype,
) -> Project:
    place, scaling = weights.w1.device, weights.scaling
    if weights.a2_scale is not None:
        scaling = "static"
    shape = (router.rows, specs[0].width)
    fused = isinstance(tiles[0], Persistent) and scaling in ("static", "group")
    up = _up(device, router, specs[0], tiles[0], weights.w1, dtype)
    down = _down(device, router, specs[1], tiles[1], weights.w2)
    new_hidden = empty(shape, FP8 if fused else dtype, place)
    new_scale = empty((router.rows, ceil_div(shape[1], GROUP)), torch.float32, place)
    new_result = empty((router.rows, specs[1].width), dtype, place)
    quantize = None
    if scaling and not fused:
        quantize = launch.quantizer(device, place, shape, shape[1], scaling, router.capacity)

    def run(x: Tensor, x_scale: Tensor | None, weights: Weights, routing: Routing) -> Tensor:
        hidden, scale = new_hidden(), weights.a2_scale
        if fused and scale is None:
            scale = new_scale()
        operands = weights.w1, weights.w1_scale, x, x_scale
        up(operands, hidden, scale if fused else None, routing)
        if quantize:
            hidden, scale = quantize(hidden, scale, routing.counts)
        result: Tensor = new_result()
        down((weights.w2, weights.w2_scale, hidden, scale), result, routing)
        return result

    return run


def _up(
    device: Device, router: Router, product: Product, tile: Tile, w1: Tensor, dtype: torch.dtype
) -> Callable[..., None]:
    work = router.most_tiles * ceil_div(product.width, tile.weight_rows // 2)
    constants: dict[str, Any] = {"PRODUCT": product, "TILE": tile}
    if isinstance(tile, Persistent):
        constants["DTYPE"] = gl.float16 if dtype == torch.float16 else gl.bfloat16
        run = _persistent(hopper_kernels.moe_up_persistent, device, work, w1, constants)
        return lambda operands, hidden, scale, r: run(*operands, hidden, r.table, r.tokens, scale)
    run = Launch(
        kernels.moe_up, (work,), device, warps=tile.warps, **router.constants, **constants
    ).run
    return lambda operands, hidden, scale, r: run(
        *operands, hidden, r.table, r.tokens, r.ids, r.expert_map, r.positions
    )


def _down(
    device: Device, router: Router, product: Product, tile: Tile, w2: Tensor
) -> Callable[..., None]:
    work = router.most_tiles * ceil_div(product.width, tile.weight_rows)
    constants: dict[str, Any] = {"PRODUCT": product, "TILE": tile}
    if isinstance(tile, Persistent):
        run = _persistent(hopper_kernels.moe_down_persistent, device, work, w2, constants)
        return lambda operands, result, r: run(*operands, result, r.table)
    constants |= {name: router.constants[name] for name in ("slots", "GLOBAL")}
    run = Launch(kernels.moe_down, (work,), device, warps=tile.warps, **constants).run
    return lambda operands, result, r: run(*operands, result, r.table, r.ids, r.expert_map)


def _persistent(
    kernel: object, device: Device, work: int, weight: Tensor, constants: dict[str, Any]
) -> Callable[..., None]:
    experts, rows, depth = weight.shape
    block = (constants["TILE"].weight_rows // 2, _STEP_BYTES // weight.element_size())
    described = matrix(weight.dtype, (experts * rows, depth), weight.stride(1), block)
    grid = (min(work, device.multiprocessors),)
    run = DescribedLaunch(kernel, grid, device, [described], warps=4, **constants).run
    return lambda weight, *rest: run(weight, weight, *rest)  # As a descriptor, and as a pointer.
