"""The host's side of `tma_pipeline`, and of the 16-bit `persistent_gemm` that is built on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..cluster import ClusterLaunch
from ..device import Device
from ..layout import dense_row_stride, row_count
from ..sizes import ceil_div
from ..tma import Describe, TmaLaunch, matrix

TILE_ROWS = 128
_BOX = 64
ELEMENTS = {torch.float16: "f16", torch.bfloat16: "bf16"}


class PipelineLaunch(TmaLaunch, ClusterLaunch):
    """Persistent clusters for so many `tiles`, with the shared memory of `tma_pipeline`.

    `ring_bytes` more lie before that.
    """

    def __init__(
        self,
        kernel: Any,
        device: Device,
        tile: Any,
        tiles: int,
        matrices: Sequence[Describe],
        ring_bytes: int = 0,
        **arguments: Any,
    ) -> None:
        super().__init__(
            kernel,
            (min(tiles, device.sm_count // tile.cluster),),
            device,
            matrices,
            size=tile.cluster,
            extra_bytes=tile.stages * (tile.stage_bytes + 16) + 1024 + ring_bytes,
            warps=4,
            TILE=tile,
            **arguments,
        )


@dataclass(frozen=True)
class Tile:
    """A tile of `persistent_gemm`, and what that needs to know of the GEMM at compile time."""

    columns: int
    """Of each weight: a multiple of 64."""
    part: int
    """How many columns the epilogue takes at a time."""
    stages: int
    slots: int
    """How many slots of shared memory the epilogue of each warp group has."""
    cluster: int = 1
    """1, or 2 for CTAs that take neighbouring rows, and share their loads of the weights."""
    group_m: int = 8
    """How many clusters' rows run side by side."""
    registers: int = 240
    """Of a consumer thread. That leaves 24 for the threads that run TMA, and 232 leaves 40."""
    weights: int = 1
    """How many weights multiply the same x, side by side in the accumulators."""
    terms: int = 1
    """How many products are added up, each with its own x and weights."""
    transposed: bool = False
    """Whether the weights are [K, columns], rather than [columns, K] as in `nn.Linear`."""
    left_transposed: bool = False
    """Whether x is [K, rows]."""
    in_place: bool = False
    """Whether an output may also be an input of the epilogue, so that no row may be done twice."""
    later_ks: tuple[int, ...] = ()
    """The K of each term after the first."""
    element: str = ""
    width: int = 0
    sources: int = 0
    """How many matrices the epilogue loads. Their descriptors follow the operands'."""
    results: int = 0
    """How many it stores. Theirs come next."""

    @property
    def operands(self) -> int:
        return self.terms * (1 + self.weights)

    @property
    def buffers(self) -> int:
        """Of a slot."""
        return max(1, self.sources)

    @property
    def pieces(self) -> int:
        """How many slots a part goes through."""
        return max(1, self.results // self.buffers)

    @property
    def buffer_bytes(self) -> int:
        return 2 * _BOX * self.part

    @property
    def slot_bytes(self) -> int:
        return self.buffers * self.buffer_bytes

    @property
    def ring_bytes(self) -> int:
        """Both warp groups' slots, and their barriers."""
        return 2 * self.slots * self.slot_bytes + 1024

    @property
    def stage_bytes(self) -> int:
        return (TILE_ROWS + self.weights * self.columns) * 2 * _BOX

    def count(self, rows: int, width: int) -> int:
        """Those of a cluster count as one."""
        return ceil_div(rows, self.cluster * TILE_ROWS) * ceil_div(width, self.columns)

    def waves(self, device: Device, rows: int, width: int) -> int:
        return ceil_div(self.count(rows, width), device.sm_count // self.cluster)

    def result(self, dtype: torch.dtype, rows: int, width: int, row_stride: int) -> Describe:
        """Describe a matrix that the epilogue loads or stores."""
        return matrix(dtype, (rows, width), row_stride, (_BOX, self.part))


def gemm_launch(
    kernel: Any,
    device: Device,
    tile: Tile,
    operands: Sequence[Tensor],
    results: Sequence[Describe],
    sources: Sequence[Describe] = (),
    **arguments: Any,
) -> PipelineLaunch:
    """`operands` are examples of each term's x, and then of each term's weights."""
    x, width = operands[0], operands[-1].shape[tile.transposed]
    tile = replace(
        tile, element=ELEMENTS[x.dtype], width=width, sources=len(sources), results=len(results)
    )
    tile = replace(tile, later_ks=tuple(own.shape[-1] for own in operands[1 : tile.terms]))
    matrices = [
        matrix(x.dtype, (row_count(own), own.shape[-1]), dense_row_stride(own), (_BOX, _BOX))
        for own in operands
    ]
    rows, k = x.shape[::-1] if tile.left_transposed else (row_count(x), x.shape[-1])
    arguments |= {"rows": rows, "K" if "K" in kernel.arg_names else "k": k}
    count = tile.count(rows, width)
    return PipelineLaunch(
        kernel, device, tile, count, [*matrices, *sources, *results], tile.ring_bytes, **arguments
    )


def weight_gradient_launch(
    kernel: Any, device: Device, tile: Tile, grad: Tensor, x: Tensor, results: int, sources: int
) -> PipelineLaunch:
    """For `grad.T @ x`, whose epilogue stores and loads so many dense matrices of that shape."""
    tile = replace(tile, transposed=True, left_transposed=True, in_place=True)
    dense = tile.result(x.dtype, grad.shape[1], x.shape[1], x.shape[1])
    return gemm_launch(kernel, device, tile, [grad, x], [dense] * results, [dense] * sources)
