"""Bound launches of the backward pass.

It routes the slots again, which takes microseconds. So the forward pass keeps only the gate and up
projections, in rows that are in slot order. Those are the steps:

1. The result's gradient times w2, whose epilogue gives the projections' gradients.
2. Those times w1, and each token's sum of the rows: the gradient of x.
3. The gradients of the weights and biases. They are the largest, and so are allocated last.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..runtime.architectures import specialized
from ..runtime.device import Device
from ..runtime.dispatch import empty
from ..runtime.launcher import Launch
from ..runtime.sizes import ceil_div, power_of_two
from . import backward_kernels, launch, projections, tiles
from .formats import Gradients, Tokens, Weights, gradient_strides, is_transposed
from .launch import Router, Routing
from .specs import Gemm, Streamed, Tile, WeightGemm
from .tiles import Load

Backward = Callable[[Tokens, Weights, Tensor, Tensor], Gradients]
"""Takes the result's gradient and the projections last."""


def bind(
    device: Device,
    tokens: Tokens,
    weights: Weights,
    grad: Tensor,
    wanted: Sequence[bool],
    overwrite: bool,
) -> Backward:
    """`wanted` has a flag for each of the `Gradients`. `overwrite` is for the projections."""
    for_x, for_w1, for_w2, for_router, for_w1_bias, for_w2_bias = wanted
    (experts, k, width), (count, top_k) = weights.w2.shape, tokens.topk_ids.shape
    place, dtype, load = grad.device, grad.dtype, launch.load_of(tokens, experts)
    up, down = projections.gemms(grad.stride(0), None, weights)
    first = replace(_transposed(up, down), backward=True)
    second = replace(_transposed(down, up), k=2 * width, x_stride=2 * width)
    swapped = weights._replace(w1=weights.w2.mT, w2=weights.w1.mT)
    chosen = projections.pick_tiles(device, load, (first, second), grad, swapped, dtype)
    router = launch.router(device, tokens, experts, chosen[0], alone=False, backward=True)
    differentiate, terms = _hidden_gradient(device, router, first, chosen[0], dtype)
    project = projections.down(device, router, second, chosen[1], dtype)
    add_up = launch.combiner(device, count, top_k, k, early=True)
    add_terms = _router_gradient(device, router, first, terms, weights.w2_bias is not None)
    of_w1 = WeightGemm(k, tokens.x.stride(0), 2 * width, experts, not is_transposed(weights.w1), 0)
    of_w2 = WeightGemm(k, grad.stride(0), width, experts, is_transposed(weights.w2), 1)
    w1_gradient = _weight_gradient(device, load, of_w1, router.rows, tokens.x)
    w2_gradient = _weight_gradient(device, load, of_w2, router.rows, grad)
    w1_bias_gradient = _bias_gradient(device, grad, experts, 2 * width, 2 * width)
    w2_bias_gradient = _bias_gradient(device, grad, experts, k, grad.stride(0))
    new_projected, new_hidden, new_rows = (
        empty((router.rows, columns), dtype, place) for columns in (2 * width, width, k)
    )
    new_terms = empty((router.rows, terms), torch.float32, place)
    new_x = empty((count, k), dtype, place)
    new_w1, new_w2 = (empty(tuple(w.shape), dtype, place, gradient_strides(w)) for w in weights[:2])

    def run(tokens: Tokens, weights: Weights, grad: Tensor, projected: Tensor) -> Gradients:
        assert tokens.topk_weights is not None
        routing = router.run(tokens)
        grad_x = grad_w1 = grad_w2 = grad_router = grad_w1_bias = grad_w2_bias = None
        grad_projected = projected if overwrite else new_projected()
        weighted, row_terms = new_hidden() if for_w2 else None, new_terms()
        inputs = weights.w2, grad, projected, routing.row_weights
        differentiate(*inputs, grad_projected, weighted, row_terms, routing.table, routing.tokens)
        if for_x:
            rows, grad_x = new_rows(), new_x()
            project((weights.w1, None, grad_projected, None, None), rows, routing)
            add_up(rows, routing.positions, None, grad_x)
            del rows
        if for_router:
            grad_router = torch.empty_like(tokens.topk_weights)
            for_bias = weights.w2_bias, grad, tokens.topk_ids, tokens.expert_map
            add_terms(row_terms, routing.positions, grad_router, *for_bias)
        if for_w2:
            w2_gradient(weighted, grad_w2 := new_w2(), grad, routing.tokens, routing.bounds)
        del weighted, row_terms
        if for_w1:
            w1_gradient(
                grad_projected, grad_w1 := new_w1(), tokens.x, routing.tokens, routing.bounds
            )
        if for_w1_bias:
            grad_w1_bias = w1_bias_gradient(grad_projected, routing, gathered=False)
        if for_w2_bias:
            grad_w2_bias = w2_bias_gradient(grad, routing, gathered=True)
        return Gradients(grad_x, grad_w1, grad_w2, grad_router, grad_w1_bias, grad_w2_bias)

    return run


def _transposed(gemm: Gemm, other: Gemm) -> Gemm:
    """Return `gemm` on the transpose of the `other` one's weights."""
    return replace(
        gemm,
        expert_stride=other.expert_stride,
        row_stride=other.k_stride,
        k_stride=other.row_stride,
    )


def _hidden_gradient(
    device: Device, router: Router, gemm: Gemm, tile: Tile, dtype: torch.dtype
) -> tuple[Callable[..., None], int]:
    """Also return how many terms of a router weight's gradient it stores for each row."""
    across = ceil_div(gemm.width, tile.weight_rows)
    work = router.most_tiles * across
    if not isinstance(tile, Streamed):
        own = specialized(device, __package__)
        return own.hidden_gradient(device, work, gemm, tile, dtype), own.terms(gemm)
    kernel = backward_kernels.moe_hidden_gradient
    return Launch(kernel, (work,), device, warps=tile.warps, GEMM=gemm, TILE=tile).run, across


def _router_gradient(
    device: Device, router: Router, gemm: Gemm, terms: int, biased: bool
) -> Callable[..., None]:
    slots, block = (8, 256) if biased else (64, min(32, power_of_two(terms)))
    constants: dict[str, Any] = {"TERMS": terms, "GEMM": gemm, "SLOTS": slots, "BLOCK": block}
    kernel, grid = backward_kernels.moe_router_gradient, (ceil_div(router.rows, slots),)
    return Launch(kernel, grid, device, warps=4, **router.constants, **constants).run


def _weight_gradient(
    device: Device, load: Load, gemm: WeightGemm, rows: int, gathered: Tensor
) -> Callable[..., None]:
    own = specialized(device, __package__)
    bound: Callable[..., None] | None = own and own.weight_gradient(device, gemm, rows, gathered)
    if bound:
        return bound
    tile, kernel = tiles.weight_gradient(load), backward_kernels.moe_weight_gradient
    return Launch(kernel, (tile.count(gemm),), device, warps=tile.warps, GEMM=gemm, TILE=tile).run


def _bias_gradient(
    device: Device, like: Tensor, experts: int, width: int, stride: int
) -> Callable[..., Tensor]:
    block, new_out = 128, empty((experts, width), like.dtype, like.device)
    constants = {"STRIDE": stride, "WIDTH": width, "ROWS": 64, "BLOCK": block}
    kernel, grid = backward_kernels.moe_bias_gradient, (experts * ceil_div(width, block),)
    add_up = Launch(kernel, grid, device, warps=4, **constants).run

    def run(values: Tensor, routing: Routing, gathered: bool) -> Tensor:
        out: Tensor = new_out()
        sources = (routing.tokens, routing.row_weights) if gathered else (None, None)
        add_up(values, out, routing.bounds, *sources)
        return out

    return run
