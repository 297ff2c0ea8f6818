"""Bound launches of the sm_90 kernels, with the descriptors of their tensors."""

from collections.abc import Callable

from torch import Tensor

from ...runtime.device import Device
from ...runtime.hopper.pipeline_launch import Tile, gemm_launch, weight_gradient_launch
from . import kernels

# The rows of a group, at most 2,048, stay in L2 while the weight streams past once.
_TILE = Tile(256, 32, stages=4, slots=4, cluster=2, group_m=8)
COLUMNS = _TILE.columns
# Here it is x that stays in L2, and the powers that stream past.
_WEIGHT_TILE = Tile(256, 64, stages=4, slots=2, cluster=2, group_m=1, registers=232)


def powers(
    device: Device, x: Tensor, weight: Tensor, stride: int | None, again: bool
) -> Callable[..., None]:
    """Takes a chunk's x, the weight, its powers if they have a `stride`, labels, stats and
    summaries.

    The powers' padding is filled with zeros.
    """
    results = [] if stride is None else [_TILE.result(x.dtype, len(x), stride, stride)]
    return gemm_launch(
        kernels.head_powers_tma, device, _TILE, [x, weight], results, again=int(again)
    ).run


def weight_gradient(device: Device, powers: Tensor, x: Tensor, add: bool) -> Callable[..., None]:
    """Takes a chunk's powers, its scaled x, and the dense sum over the chunks."""
    kernel = kernels.head_weight_gradient_tma
    run = weight_gradient_launch(kernel, device, _WEIGHT_TILE, powers, x, 1, int(add)).run
    return lambda powers, x, total: run(powers, x, total, total if add else None)
