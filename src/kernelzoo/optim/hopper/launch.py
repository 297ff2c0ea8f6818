"""The bound launch of the sm_90 kernel."""

from dataclasses import replace

from torch import Tensor

from ...runtime.device import Device
from ...runtime.hopper.pipeline_launch import gemm_launch
from ...runtime.launcher import Launch
from . import kernels, tiles


def update(device: Device, grad: Tensor, x: Tensor) -> Launch:
    (tokens, rows), width = grad.shape, x.shape[1]
    tile = tiles.update(device, rows, tokens, width)
    tile = replace(tile, transposed=True, left_transposed=True, in_place=True)
    slot = [tile.result(x.dtype, rows, width, width)] * 3
    return gemm_launch(kernels.adamw_weight_gradient_tma, device, tile, [grad, x], slot, slot)
