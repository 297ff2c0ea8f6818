"""Bound launches of the sm_90 kernels. None means that cuBLAS is to run instead."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ...runtime.device import Device
from ...runtime.hopper.pipeline_launch import Tile, gemm_launch, weight_gradient_launch
from . import kernels, tiles

Fill = Callable[..., None]
Tensors = Sequence[Tensor]

_DESCRIPTORS = 9


def summed(device: Device, lefts: Tensors, rights: Tensors, transposed: bool) -> Fill | None:
    rows, width = len(lefts[0]), rights[0].shape[transposed]
    tile = tiles.summed(device, rows, [left.shape[1] for left in lefts], width, rows)
    if tile is None or width % 8:
        return None
    out = tile.result(lefts[0].dtype, rows, width, width)
    tile = replace(tile, transposed=transposed)
    return _launch(kernels.linear_tma, device, tile, lefts, rights, [out], [], None)


def weight_gradient(device: Device, grad: Tensor, x: Tensor) -> Fill | None:
    (tokens, rows), width = grad.shape, x.shape[1]
    if not (tile := tiles.summed(device, rows, [tokens], width, tokens)):
        return None
    return weight_gradient_launch(kernels.weight_gradient_tma, device, tile, grad, x, 1, 0).run


def gated(device: Device, lefts: Tensors, rights: Tensors, name: str) -> Fill | None:
    rows, width = len(lefts[0]), len(rights[0])
    if width % 8:
        return None
    tile = tiles.gated(device, rows, lefts[0].shape[1], width)
    hidden, half = (tile.result(lefts[0].dtype, rows, width, n * width) for n in (1, 2))
    kernel, tile = kernels.linear_gated_fwd_tma, replace(tile, weights=2)
    return _launch(kernel, device, tile, lefts, rights, [hidden, half, half], [], name)


def gated_backward(device: Device, lefts: Tensors, rights: Tensors, name: str) -> Fill:
    rows, (k, width) = len(lefts[0]), rights[0].shape
    tile = tiles.gated_backward(device, rows, k, width)
    halves = 2 * [tile.result(lefts[0].dtype, rows, width, 2 * width)]
    kernel = kernels.linear_gated_bwd_tma
    tile = replace(tile, transposed=True, in_place=True)
    return _launch(kernel, device, tile, lefts, rights, halves, halves, name)


def _launch(
    kernel: Any,
    device: Device,
    tile: Tile,
    lefts: Tensors,
    rights: Tensors,
    results: Sequence[Any],
    sources: Sequence[Any],
    activation: str | None,
) -> Fill:
    used = len(lefts) + len(rights) + len(sources) + len(results)
    spare: dict[str, Any] = {f"desc{place}": None for place in range(used, _DESCRIPTORS)}
    tile, operands = replace(tile, terms=len(lefts)), [*lefts, *rights]
    return gemm_launch(
        kernel, device, tile, operands, results, sources, ACTIVATION=activation, **spare
    ).run
