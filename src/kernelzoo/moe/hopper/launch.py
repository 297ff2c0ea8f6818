"""Bound launches of the sm_90 GEMMs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime.device import Device
from ...runtime.gluon import gl
from ...runtime.hopper.pipeline_launch import ELEMENTS, PipelineLaunch
from ...runtime.layout import aligned
from ...runtime.sizes import ceil_div
from ...runtime.tma import TmaLaunch, matrix, strided
from ..formats import GROUP, Weights
from ..specs import Gemm, WeightGemm
from ..tiles import Load
from . import kernels, tiles, weight_kernels
from .epilogues import TERM_COLUMNS
from .producer import BLOCK_BYTES
from .tiles import Persistent


def pick_tiles(
    device: Device,
    load: Load,
    gemms: tuple[Gemm, Gemm],
    x: Tensor,
    weights: Weights,
    dtype: torch.dtype,
) -> tuple[Persistent, Persistent] | None:
    """Return None where the plain kernels are to run. The up projection of these can quantise."""
    return tiles.projections(device, load, *gemms) if _can_take(gemms, x, weights, dtype) else None


def _can_take(gemms: tuple[Gemm, Gemm], x: Tensor, weights: Weights, dtype: torch.dtype) -> bool:
    return (
        dtype.itemsize == 2
        and all(_is_one_matrix(gemm, x.element_size()) for gemm in gemms)
        and aligned(x, weights.w1, weights.w2)
        and x.stride(-2) * x.element_size() % 16 == 0
        and all(gemm.k % 16 == 0 for gemm in gemms)
        and gemms[0].width % (GROUP if weights.scaling == "group" else 16) == 0
        and not (weights.scaling and weights.interleaved)
    )


def _lines(gemm: Gemm) -> tuple[int, int, int]:
    """Return how many dense lines of memory an expert's weights are, their length and stride."""
    if gemm.transposed:
        return gemm.k, gemm.weight_count, gemm.k_stride
    return gemm.weight_count, gemm.k, gemm.row_stride


def _is_one_matrix(gemm: Gemm, item_bytes: int) -> bool:
    """Whether TMA can see all experts' weights so. A step's K must end within the expert's own."""
    lines, _, stride = _lines(gemm)
    return (
        (item_bytes == 2 and gemm.k % 64 == 0 if gemm.transposed else gemm.k_stride == 1)
        and gemm.expert_stride == lines * stride > 0
        and gemm.experts * lines < 2**31
        and stride * item_bytes % 16 == 0
    )


def up(
    device: Device, work: int, gemm: Gemm, tile: Persistent, given: torch.dtype, dtype: torch.dtype
) -> Callable[..., None]:
    """The weights have the dtype `given`."""
    element = gl.float16 if dtype == torch.float16 else gl.bfloat16
    run = _bind(kernels.moe_up_persistent, device, work, gemm, tile, given, DTYPE=element)
    return lambda operands, outputs, scale, r: run(*operands, *outputs, r.table, r.tokens, scale)


def down(
    device: Device, work: int, gemm: Gemm, tile: Persistent, given: torch.dtype
) -> Callable[..., None]:
    run = _bind(kernels.moe_down_persistent, device, work, gemm, tile, given)
    return lambda operands, result, r: run(*operands, result, r.table)


def hidden_gradient(
    device: Device, work: int, gemm: Gemm, tile: Persistent, dtype: torch.dtype
) -> Callable[..., None]:
    return _bind(kernels.moe_hidden_gradient_persistent, device, work, gemm, tile, dtype)


def terms(gemm: Gemm) -> int:
    return ceil_div(gemm.width, TERM_COLUMNS.value)


def _bind(
    kernel: object,
    device: Device,
    work: int,
    gemm: Gemm,
    tile: Persistent,
    dtype: torch.dtype,
    **constants: Any,
) -> Callable[..., None]:
    lines, length, stride = _lines(gemm)
    half, block_k = tile.weight_rows // 2, BLOCK_BYTES.value // dtype.itemsize
    block = (block_k, half) if gemm.transposed else (half, block_k)
    described = matrix(dtype, (gemm.experts * lines, length), stride, block)
    grid = (min(work, device.sm_count),)
    run = TmaLaunch(
        kernel, grid, device, [described], warps=4, GEMM=gemm, TILE=tile, **constants
    ).run
    return lambda weight, *rest: run(weight, weight, *rest)  # As a descriptor, and as a pointer.


def weight_gradient(
    device: Device, gemm: WeightGemm, rows: int, gathered: Tensor
) -> Callable[..., None] | None:
    """Return None where the plain kernel is to run."""
    dtype, sizes = gathered.dtype, (gemm.gathered, gemm.gathered_stride, gemm.dense)
    if dtype not in ELEMENTS or not aligned(gathered) or any(size % 8 for size in sizes):
        return None
    if (tile := tiles.weight_gradient(device, gemm, ELEMENTS[dtype])) is None:
        return None
    height, width = (gemm.dense, gemm.gathered) if gemm.transposed else (gemm.gathered, gemm.dense)
    steps = (gemm.dense, gemm.dense, 1)
    described = [
        strided(dtype, (rows, tile.block_k, gemm.dense), steps, (1, tile.block_k, 64)),
        strided(dtype, (gemm.experts, height, width), (height * width, width, 1), (1, 64, 64)),
    ]
    kernel = weight_kernels.moe_weight_gradient_persistent
    return PipelineLaunch(
        kernel, device, tile, tile.count(gemm), described, tile.ring_bytes, GEMM=gemm
    ).run
