"""Bound launches of the sm_90 kernels, with the descriptors of their tensors."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from ...runtime.device import Device
from ...runtime.hopper.pipeline_launch import gemm_launch
from ...runtime.layout import row_count
from . import kernels, tiles

Fill = Callable[..., None]


def projection(
    device: Device, x: Tensor, gate_weight: Tensor, up_weight: Tensor, name: str, keep: bool
) -> Fill | None:
    width, k = gate_weight.shape
    if not (tile := tiles.projection(device, row_count(x), k, width, keep)):
        return None
    hidden, half = (tile.result(x.dtype, row_count(x), width, n * width) for n in (1, 2))
    return gemm_launch(
        kernels.gated_projection_fwd_tma,
        device,
        replace(tile, weights=2),
        [x, gate_weight, up_weight],
        [hidden, half, half] if keep else [hidden],
        sources=(),
        ACTIVATION=name,
        **({} if keep else {"gate_desc": None, "up_desc": None}),
    ).run


def down(device: Device, hidden: Tensor, weight: Tensor) -> Fill | None:
    width, k = weight.shape
    if not (tile := tiles.down(device, row_count(hidden), k, width)):
        return None
    kernel, out = (
        kernels.down_projection_fwd_tma,
        tile.result(hidden.dtype, len(hidden), width, width),
    )
    return gemm_launch(kernel, device, tile, [hidden, weight], [out]).run


def projection_backward(device: Device, grad: Tensor, weight: Tensor, name: str) -> Fill | None:
    k, width = weight.shape
    if not (tile := tiles.projection_backward(device, row_count(grad), k, width)):
        return None
    halves = 2 * [tile.result(grad.dtype, row_count(grad), width, 2 * width)]
    return gemm_launch(
        kernels.gated_projection_bwd_tma,
        device,
        replace(tile, transposed=True, in_place=True),
        [grad, weight],
        results=halves,
        sources=halves,
        ACTIVATION=name,
    ).run


def input_gradient(
    device: Device, grad_gate: Tensor, gate_weight: Tensor, up_weight: Tensor
) -> Fill | None:
    k, width = gate_weight.shape
    if not (tile := tiles.input_gradient(device, len(grad_gate), k, width)):
        return None
    return gemm_launch(
        kernels.input_gradient_tma,
        device,
        replace(tile, terms=2, transposed=True),
        [grad_gate, grad_gate, gate_weight, up_weight],
        [tile.result(grad_gate.dtype, len(grad_gate), width, width)],
    ).run
