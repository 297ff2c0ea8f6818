"""Bound launches of the sm_90 kernels. Each is None where cuBLAS measures faster."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ...runtime.device import Device
from ...runtime.hopper.pipeline_launch import Tile, gemm_launch
from . import kernels, tiles

Fill = Callable[..., None]
Tensors = Sequence[Tensor]

_DESCRIPTORS = 9


def summed(device: Device, lefts: Tensors, rights: Tensors, transposed: bool) -> Fill | None:
    rows, width = len(lefts[0]), rights[0].shape[transposed]
    tile = tiles.summed(device, rows, [left.shape[1] for left in lefts], width)
    if tile is None or width % 8:
        return None
    out, tile = (
        tile.result(lefts[0].dtype, rows, width, width),
        replace(tile, transposed=transposed),
    )
    return _launch(kernels.lora_linear_tma, device, tile, lefts, rights, [out], [], None)


def gated(device: Device, lefts: Tensors, rights: Tensors, name: str) -> Fill | None:
    rows, (width, k) = len(lefts[0]), rights[0].shape
    if not (tile := tiles.gated(device, rows, k, width)):
        return None
    hidden, half = (tile.result(lefts[0].dtype, rows, width, n * width) for n in (1, 2))
    kernel, tile = kernels.lora_gated_projection_fwd_tma, replace(tile, weights=2)
    return _launch(kernel, device, tile, lefts, rights, [hidden, half, half], [], name)


def gated_backward(device: Device, lefts: Tensors, rights: Tensors, name: str) -> Fill | None:
    rows, (k, width) = len(lefts[0]), rights[0].shape
    if not (tile := tiles.gated_backward(device, rows, k, width)):
        return None
    halves = 2 * [tile.result(lefts[0].dtype, rows, width, 2 * width)]
    kernel = kernels.lora_gated_projection_bwd_tma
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
