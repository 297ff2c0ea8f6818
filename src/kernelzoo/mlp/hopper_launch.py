"""Bound launches of the sm_90 kernels, with the descriptors of their tensors."""

from collections.abc import Callable

from torch import Tensor

from ..runtime.descriptors import Describe, DescribedLaunch, matrix
from ..runtime.device import Device
from ..runtime.layout import dense_row_stride, row_count
from ..runtime.pipeline import GROUP_ROWS, STEP
from . import hopper_kernels
from .tiles import Persistent


def projection(
    device: Device,
    tile: Persistent,
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    name: str,
    keep: bool,
) -> Callable[..., None]:
    width = len(gate_weight)
    weights = [_operand(weight, (tile.columns, STEP.value)) for weight in (gate_weight, up_weight)]
    hidden, half = _result(x, width, width, tile), _result(x, width, 2 * width, tile)
    kernel = hopper_kernels.gated_projection_fwd_tma
    results = [hidden, half, half] if keep else [hidden]
    absent = {} if keep else {"gate_desc": None, "up_desc": None}
    return _bind(kernel, device, tile, x, width, [*weights, *results], ACTIVATION=name, **absent)


def projection_backward(
    device: Device, tile: Persistent, grad: Tensor, weight: Tensor, name: str
) -> Callable[..., None]:
    width = weight.shape[1]
    half = _result(grad, width, 2 * width, tile)
    matrices = [_operand(weight, (STEP.value, tile.columns)), half, half, half, half]
    kernel = hopper_kernels.gated_projection_bwd_tma
    return _bind(kernel, device, tile, grad, width, matrices, ACTIVATION=name, SLOTS=tile.slots)


def _operand(tensor: Tensor, block: tuple[int, int]) -> Describe:
    shape = (row_count(tensor), tensor.shape[-1])
    return matrix(tensor.dtype, shape, dense_row_stride(tensor), block)


def _result(x: Tensor, width: int, row_stride: int, tile: Persistent) -> Describe:
    return matrix(x.dtype, (row_count(x), width), row_stride, (GROUP_ROWS.value, tile.part))


def _bind(
    kernel: object,
    device: Device,
    tile: Persistent,
    x: Tensor,
    width: int,
    matrices: list[Describe],
    **arguments: object,
) -> Callable[..., None]:
    return DescribedLaunch(
        kernel,
        (min(tile.count(row_count(x), width), device.multiprocessors),),
        device,
        [_operand(x, (GROUP_ROWS.value, STEP.value)), *matrices],
        warps=4,
        rows=row_count(x),
        DEPTH=x.shape[-1],
        WIDTH=width,
        BAND=tile.band,
        STAGES=tile.stages,
        **arguments,
    ).run
