"""Bound launches of the adapters' thin GEMMs, for one group. `portable.py` says what each does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..runtime import dispatch
from ..runtime.device import Device
from ..runtime.launcher import Launch
from ..runtime.sizes import ceil_div
from . import dropout, kernels, tiles
from .records import Adapter, Group

_SLOTS = 3


@dataclass(frozen=True)
class Job:
    """A wide matrix and an adapter's `a` or `b`, as a kernel knows them at compile time."""

    width: int
    stride: int
    rank: int
    first: int
    columns: int
    column_stride: int
    """Of the adapter, along the wide matrix's columns."""
    rank_stride: int
    threshold: int | None = None
    row_keys: int = 0
    column_keys: int = 0
    masks: int = 0
    activation: str | None = None
    start: int = 0
    """This and the next two say where the adapter goes in its packed copy."""
    packed_column_stride: int = 0
    packed_rank_stride: int = 0


@dataclass(frozen=True)
class Tiling:
    columns: int
    """Of the group's low-rank values."""
    ranks: int
    rank_blocks: int
    rows: int
    block: int
    stages: int


def _slots(name: str, values: Sequence[object], spare: object = None) -> dict[str, Any]:
    return {f"{name}{i}": values[i] if i < len(values) else spare for i in range(_SLOTS)}


class Steps:
    def __init__(self, device: Device, group: Group, activation: str | None) -> None:
        self._device, self._group = device, group
        adapters = group.adapters
        self._spare = (None,) * (_SLOTS - len(adapters))
        self._of_a = [self._job_of_a(adapter) for adapter in adapters]
        self._of_b = [self._job_of_b(adapter) for adapter in adapters]
        self.forward = self._forward()
        self.backward = self._backward()
        self.gradients = self._gradients(activation)
        tile = tiles.ADD_DROPPED
        grid = ceil_div(group.rows, tile.rows), ceil_div(group.in_features, tile.block)
        jobs = _slots("JOB", self._of_a) | {"TILE": self._tiling(self._of_a, tile)}
        self.add_dropped = self._launch(kernels.lora_add_dropped, grid, tile, **jobs)

    def _job_of_a(self, adapter: Adapter) -> Job:
        group, (rank_stride, column_stride) = self._group, adapter.a.stride()
        width, place = group.in_features, (adapter.rank, adapter.first, adapter.columns)
        job = Job(width, width, *place, column_stride, rank_stride)
        if not adapter.dropout:
            return job
        return replace(
            job,
            threshold=dropout.threshold(adapter),
            row_keys=group.masks * group.mask_width + adapter.mask,
            column_keys=adapter.mask * group.mask_width,
            masks=group.masks,
        )

    def _job_of_b(self, adapter: Adapter) -> Job:
        width, place = len(adapter.b), (adapter.rank, adapter.first, adapter.columns)
        column_stride, rank_stride = adapter.b.stride()
        return Job(width, self._group.grad_stride or width, *place, column_stride, rank_stride)

    def _tiling(self, jobs: Sequence[Job], tile: tiles.Tile) -> Tiling:
        most = max(job.columns for job in jobs)
        ranks = tiles.ranks(most), ceil_div(most, tiles.ranks(most))
        return Tiling(self._group.columns, *ranks, tile.rows, tile.block, tile.stages)

    def _launch(
        self, kernel: Any, grid: tuple[int, ...], tile: tiles.Tile, **arguments: Any
    ) -> Callable[..., None]:
        rows = self._group.rows
        return Launch(kernel, grid, self._device, warps=tile.warps, rows=rows, **arguments).run

    def _empty(self, *shape: int, dtype: torch.dtype | None = None) -> Callable[[], Tensor]:
        return dispatch.empty(shape, dtype or self._group.dtype, self._group.device)

    def _low_rank(self, products: list[Job], packs: list[Job]) -> Callable[..., Tensor]:
        """Return a function of the two kernels' pointers, up to the partial sums."""
        group, tiling = self._group, self._tiling(products, tiles.SHRINK)
        down, across = ceil_div(group.rows, tiling.rows), len(products) * tiling.rank_blocks
        splits = tiles.splits(self._device, down * across, max(job.width for job in products))
        shrink = self._launch(
            kernels.lora_shrink,
            (down, splits, across),
            tiles.SHRINK,
            TILE=tiling,
            **_slots("JOB", products),
        )
        packing = self._tiling(packs, tiles.PACK)
        programs = ceil_div(group.rows * group.columns, tiles.SUMS) + sum(
            ceil_div(job.width, packing.block) * ceil_div(job.columns, packing.ranks)
            for job in packs
        )
        firsts = [*(adapter.first for adapter in group.adapters), group.columns, group.columns]
        finish = self._launch(
            kernels.lora_operands,
            (programs,),
            tiles.PACK,
            splits=splits,
            **_slots("factor", [float(adapter.factor) for adapter in group.adapters], 0.0),
            SECOND=firsts[1],
            THIRD=firsts[2],
            SUMS=tiles.SUMS,
            TILE=packing,
            **_slots("JOB", packs),
        )
        new_partials = self._empty(splits, group.rows, group.columns, dtype=torch.float32)
        new_low = self._empty(group.rows, group.columns)

        def run(of_shrink: Sequence[Any], of_finish: Sequence[Any]) -> Tensor:
            shrink(*of_shrink, partials := new_partials())
            finish(*of_finish, partials, low := new_low())
            return low

        return run

    def _forward(self) -> Callable[..., tuple[Tensor, list[Tensor]]]:
        group, spare = self._group, self._spare
        packs = [replace(job, first=0) for job in self._of_b]
        slots = [*range(len(packs))]
        if group.joint:
            own = {adapter.layer: slot for slot, adapter in enumerate(group.adapters)}
            slots = [own.get(layer, 0) for layer in range(len(group.out_features))]
            packs = [replace(self._of_b[slot], columns=group.columns) for slot in slots]
            packs = [job if i in own else replace(job, rank=0) for i, job in enumerate(packs)]
        packs = [replace(j, packed_column_stride=j.columns, packed_rank_stride=1) for j in packs]
        low_rank, unused = self._low_rank(self._of_a, packs), (None,) * (_SLOTS - len(packs))
        allocators = [self._empty(job.width, job.columns) for job in packs]

        def run(
            x: Tensor, a: list[Tensor], b: list[Tensor], keys: Tensor | None
        ) -> tuple[Tensor, list[Tensor]]:
            packed = [new() for new in allocators]
            sources = [b[slot] for slot in slots]
            low = low_rank((x, x, x, *a, *spare, keys), (*sources, *unused, *packed, *unused))
            return low, packed

        return run

    def _backward(self) -> Callable[..., tuple[Tensor, Tensor]]:
        width, spare = self._group.in_features, self._spare
        packed_like = partial(replace, first=0, packed_column_stride=1, packed_rank_stride=width)
        packs = [packed_like(job, start=job.first * width) for job in self._of_a]
        low_rank = self._low_rank(self._of_b, packs)
        new_packed = self._empty(self._group.columns, width)

        def run(grads: list[Tensor], a: list[Tensor], b: list[Tensor]) -> tuple[Tensor, Tensor]:
            packed = new_packed()
            of_shrink = *grads, *spare, *b, *spare, None
            return low_rank(of_shrink, (*a, *spare, packed, packed, packed)), packed

        return run

    def _gradients(self, activation: str | None) -> Callable[..., tuple[list[Tensor], ...]]:
        group, spare = self._group, self._spare
        stride = group.in_features * (2 if activation else 1)
        of_a = [
            replace(
                job, stride=stride, column_stride=1, rank_stride=job.width, activation=activation
            )
            for job in self._of_a
        ]
        of_b = [replace(job, column_stride=job.rank, rank_stride=1) for job in self._of_b]
        tile = tiles.GATED_GRADIENT if activation else tiles.GRADIENT
        tiling = self._tiling(of_a, tile)
        grid = sum(ceil_div(job.width, tile.block) for job in of_a + of_b), tiling.rank_blocks
        kernel = kernels.lora_adapter_gradients
        launch = self._launch(
            kernel, grid, tile, TILE=tiling, **_slots("A", of_a), **_slots("B", of_b)
        )
        new_a = [self._empty(*each.a.shape, dtype=each.a.dtype) for each in group.adapters]
        new_b = [self._empty(*each.b.shape, dtype=each.b.dtype) for each in group.adapters]

        def run(grads: list[Tensor], *others: Tensor | None) -> tuple[list[Tensor], ...]:
            grad_a, grad_b = [new() for new in new_a], [new() for new in new_b]
            launch(*grads, *spare, *grad_a, *spare, *grad_b, *spare, *others)
            return grad_a, grad_b

        return run
