"""Bound launches of the sm_90 kernels, with the descriptors of their tensors."""

from collections.abc import Callable

from torch import Tensor

from ...runtime.device import Device
from ...runtime.hopper.gemm_pipeline import BLOCK_K, WARPGROUP_ROWS
from ...runtime.layout import dense_row_stride, row_count
from ...runtime.tma import Describe, TmaLaunch, matrix
from . import kernels, tiles
from .tiles import Persistent


def projection(
    device: Device, x: Tensor, gate_weight: Tensor, up_weight: Tensor, name: str, keep: bool
) -> Callable[..., None] | None:
    width, k = gate_weight.shape
    if not (tile := tiles.projection(device, row_count(x), k, width)):
        return None
    weights = [
        _operand(weight, (tile.columns, BLOCK_K.value)) for weight in (gate_weight, up_weight)
    ]
    hidden, half = _result(x, width, width, tile), _result(x, width, 2 * width, tile)
    kernel = kernels.gated_projection_fwd_tma
    results = [hidden, half, half] if keep else [hidden]
    absent = {} if keep else {"gate_desc": None, "up_desc": None}
    return _bind(kernel, device, tile, x, width, [*weights, *results], ACTIVATION=name, **absent)


def projection_backward(
    device: Device, grad: Tensor, weight: Tensor, name: str
) -> Callable[..., None] | None:
    k, width = weight.shape
    if not (tile := tiles.projection_backward(device, row_count(grad), k, width)):
        return None
    half = _result(grad, width, 2 * width, tile)
    matrices = [_operand(weight, (BLOCK_K.value, tile.columns)), half, half, half, half]
    kernel = kernels.gated_projection_bwd_tma
    return _bind(kernel, device, tile, grad, width, matrices, ACTIVATION=name, SLOTS=tile.slots)


def _operand(tensor: Tensor, block: tuple[int, int]) -> Describe:
    shape = (row_count(tensor), tensor.shape[-1])
    return matrix(tensor.dtype, shape, dense_row_stride(tensor), block)


def _result(x: Tensor, width: int, row_stride: int, tile: Persistent) -> Describe:
    return matrix(x.dtype, (row_count(x), width), row_stride, (WARPGROUP_ROWS.value, tile.part))


def _bind(
    kernel: object,
    device: Device,
    tile: Persistent,
    x: Tensor,
    width: int,
    matrices: list[Describe],
    **arguments: object,
) -> Callable[..., None]:
    return TmaLaunch(
        kernel,
        (min(tile.count(row_count(x), width), device.sm_count),),
        device,
        [_operand(x, (WARPGROUP_ROWS.value, BLOCK_K.value)), *matrices],
        warps=4,
        rows=row_count(x),
        K=x.shape[-1],
        WIDTH=width,
        GROUP_M=tile.group_m,
        STAGES=tile.stages,
        **arguments,
    ).run
