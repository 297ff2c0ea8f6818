"""Bound launches of the sm_90 projections."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime.device import Device
from ...runtime.gluon import gl
from ...runtime.tma import TmaLaunch, matrix
from ..formats import GROUP, Weights
from ..specs import Gemm
from ..tiles import Load
from . import kernels, tiles
from .tiles import Persistent

_STEP_BYTES = 128


def pick_tiles(
    device: Device,
    load: Load,
    gemms: tuple[Gemm, Gemm],
    x: Tensor,
    weights: Weights,
    dtype: torch.dtype,
) -> tuple[Persistent, Persistent] | None:
    """Return None where the plain kernels are to run. The up projection of these can quantise."""
    return tiles.projections(device, load, *gemms) if _can_take(x, weights, dtype) else None


def _can_take(x: Tensor, weights: Weights, dtype: torch.dtype) -> bool:
    """Whether the kernels can take these tensors. TMA sees all experts' weights as one matrix."""
    matrices, width = (weights.w1, weights.w2), weights.w2.shape[2]
    return (
        dtype.itemsize == 2
        and all(w.stride(2) == 1 and w.stride(0) == w.shape[1] * w.stride(1) for w in matrices)
        and all(w.stride(1) > 0 and w.shape[0] * w.shape[1] < 2**31 for w in matrices)
        and all(t.data_ptr() % 16 == 0 for t in (x, *matrices))
        and all(t.stride(-2) * t.element_size() % 16 == 0 for t in (x, *matrices))
        and x.shape[-1] % 16 == 0
        and width % (GROUP if weights.scaling == "group" else 16) == 0
    )


def up(
    device: Device, work: int, gemm: Gemm, tile: Persistent, w1: Tensor, dtype: torch.dtype
) -> Callable[..., None]:
    element = gl.float16 if dtype == torch.float16 else gl.bfloat16
    constants = {"GEMM": gemm, "TILE": tile, "DTYPE": element}
    run = _bind(kernels.moe_up_persistent, device, work, w1, constants)
    return lambda operands, hidden, scale, r: run(*operands, hidden, r.table, r.tokens, scale)


def down(
    device: Device, work: int, gemm: Gemm, tile: Persistent, w2: Tensor
) -> Callable[..., None]:
    run = _bind(kernels.moe_down_persistent, device, work, w2, {"GEMM": gemm, "TILE": tile})
    return lambda operands, result, r: run(*operands, result, r.table)


def _bind(
    kernel: object, device: Device, work: int, weight: Tensor, constants: dict[str, Any]
) -> Callable[..., None]:
    experts, rows, k = weight.shape
    block = (constants["TILE"].weight_rows // 2, _STEP_BYTES // weight.element_size())
    described = matrix(weight.dtype, (experts * rows, k), weight.stride(1), block)
    grid = (min(work, device.sm_count),)
    run = TmaLaunch(kernel, grid, device, [described], warps=4, **constants).run
    return lambda weight, *rest: run(weight, weight, *rest)  # As a descriptor, and as a pointer.
