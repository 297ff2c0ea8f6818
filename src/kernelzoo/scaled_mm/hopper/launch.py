"""Bound launches of the sm_90 GEMMs."""

from collections.abc import Callable

import torch

from ...fp8.arguments import FP8
from ...moe.formats import GROUP
from ...moe.specs import Gemm
from ...runtime.device import Device
from ...runtime.hopper.pipeline_launch import PipelineLaunch
from ...runtime.tma import matrix
from ..kernels import DTYPES
from . import kernels, tiles
from .tiles import Persistent


def pick_tile(
    device: Device, gemm: Gemm, rows: int, dtype: torch.dtype, in_groups: bool
) -> Persistent | None:
    """Return None where the plain kernels are to run."""
    fits = dtype.itemsize == 2 and gemm.k % 16 == 0 and gemm.width % 16 == 0
    return tiles.pick(device, gemm, rows, in_groups) if fits else None


def bind(
    device: Device, gemm: Gemm, tile: Persistent, rows: int, dtype: torch.dtype
) -> Callable[..., None]:
    """Takes quantised x, its scales, the layers' tensors, the result and its scales."""
    x = matrix(FP8, (rows, gemm.k), gemm.k, (tile.rows, GROUP))
    weight = matrix(FP8, (gemm.width, gemm.k), gemm.k, (tile.weight_rows // 2, GROUP))
    run = PipelineLaunch(
        kernels.fp8_gated_persistent if gemm.activation else kernels.fp8_linear_persistent,
        device,
        tile,
        tile.clusters(gemm, rows),
        [x, weight, weight] if gemm.activation else [x, weight],
        rows=rows,
        DTYPE=DTYPES[dtype],
        GEMM=gemm,
    ).run
    if gemm.activation:
        return lambda x, scale, own, *results: run(x, *own[::2], scale, *own[1::2], *results)
    return lambda x, scale, own, out, _: run(x, own[0], scale, own[1], (*own, None)[2], out)
