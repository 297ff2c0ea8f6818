"""Bound launches of the sm_90 GEMMs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...fp8.arguments import FP8
from ...moe.formats import GROUP
from ...moe.specs import Gemm
from ...runtime.device import Device
from ...runtime.hopper.pipeline_launch import PipelineLaunch
from ...runtime.layout import dense_and_aligned
from ...runtime.tma import matrix
from ..kernels import DTYPES
from ..launch import Input
from . import kernels, tiles
from .tiles import SCALE_SLOT_BYTES, Persistent


def pick_tile(device: Device, gemm: Gemm, x: Input, in_groups: bool) -> Persistent | None:
    """Return None where the plain kernels are to run."""
    if x.dtype.itemsize != 2 or gemm.k % 16 or gemm.width % 16:
        return None
    return tiles.pick(device, gemm, x.rows, not x.quantized and x.stride == gemm.k, in_groups)


def bind(device: Device, gemm: Gemm, tile: Persistent, x: Input) -> Callable[..., None]:
    """Takes x, its scales, the layers' tensors, the result and its scales."""
    weights = 2 if gemm.activation else 1
    weight = matrix(FP8, (gemm.width, gemm.k), gemm.k, (tile.weight_rows // weights, GROUP))
    tokens = [] if tile.quantizes else [matrix(FP8, (x.rows, gemm.k), gemm.k, (tile.tokens, GROUP))]
    run = PipelineLaunch(
        kernels.fp8_gated_persistent if gemm.activation else kernels.fp8_linear_persistent,
        device,
        tile,
        tile.ctas(device, gemm, x.rows),
        [weight] * weights + tokens,
        tile.stages * SCALE_SLOT_BYTES,
        rows=x.rows,
        DTYPE=DTYPES[x.dtype],
        GEMM=gemm,
    ).run

    def gated(x: Tensor, scale: Tensor | None, own: Any, *results: Tensor | None) -> None:
        run(*own[::2], x, scale, *own[1::2], *results)

    def linear(x: Tensor, scale: Tensor | None, own: Any, out: Tensor, _: None) -> None:
        run(own[0], x, scale, own[1], (*own, None)[2], out)

    multiply = gated if gemm.activation else linear
    if not tile.quantizes:  # Then x is a buffer of ours.
        return multiply
    return lambda x, *others: multiply(dense_and_aligned(x), *others)
