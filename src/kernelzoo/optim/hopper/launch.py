"""The bound launch of the sm_90 kernel."""

from torch import Tensor

from ...runtime.device import Device
from ...runtime.hopper.pipeline_launch import weight_gradient_launch
from ...runtime.launcher import Launch
from . import kernels, tiles


def update(device: Device, grad: Tensor, x: Tensor) -> Launch:
    (tokens, rows), width = grad.shape, x.shape[1]
    tile = tiles.update(device, rows, tokens, width)
    return weight_gradient_launch(kernels.adamw_weight_gradient_tma, device, tile, grad, x, 3, 3)
