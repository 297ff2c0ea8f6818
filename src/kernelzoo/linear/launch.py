"""Bound launches of the adapters' thin GEMMs, for one group. `portable.py` says what each does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..runtime import dispatch
from ..runtime.device import Device
from ..runtime.launcher import Chain, Launch
from ..runtime.sizes import ceil_div
from . import dropout, kernels, tiles
from .records import Adapter, Group

Tensors = Sequence[Tensor]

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


def _names(name: str, count: int = _SLOTS) -> list[str]:
    return [f"{name}{slot}" for slot in range(count)]


class Steps:
    def __init__(self, device: Device, group: Group, activation: str | None) -> None:
        self._device, self._group, self._activation = device, group, activation
        adapters, self._keys = group.adapters, ["keys"] if group.drops else []
        self._of_a = [self._job_of_a(adapter) for adapter in adapters]
        self._of_b = [self._job_of_b(adapter) for adapter in adapters]
        self.forward = self._forward()
        self.backward, self.backward_frozen = self._backward(True), self._backward(False)
        tile = tiles.ADD_DROPPED
        grid = ceil_div(group.rows, tile.rows), ceil_div(group.in_features, tile.block)
        jobs = _slots("JOB", self._of_a) | {"TILE": self._tiling(self._of_a, tile)}
        self.add_dropped = self._launch(kernels.lora_add_dropped, grid, tile, **jobs).run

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
    ) -> Launch:
        rows = self._group.rows
        return Launch(kernel, grid, self._device, warps=tile.warps, rows=rows, **arguments)

    def _empty(self, *shape: int, dtype: torch.dtype | None = None) -> Callable[[], Tensor]:
        return dispatch.empty(shape, dtype or self._group.dtype, self._group.device)

    def _low_rank(self, products: list[Job], packs: list[Job]) -> tuple[Launch, Launch, Any]:
        """Return the two launches, and an allocator of the partial sums between them."""
        group, tile = self._group, tiles.shrink(max(job.columns for job in products))
        tiling = self._tiling(products, tile)
        down, across = ceil_div(group.rows, tiling.rows), len(products) * tiling.rank_blocks
        splits = tiles.splits(self._device, down * across, max(job.width for job in products))
        grid, jobs = (down, splits, across), _slots("JOB", products)
        shrink = self._launch(kernels.lora_shrink, grid, tile, TILE=tiling, **jobs)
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
            SECOND=firsts[1],
            THIRD=firsts[2],
            SUMS=tiles.SUMS,
            TILE=packing,
            **_slots("factor", [float(adapter.factor) for adapter in group.adapters], 0.0),
            **_slots("JOB", packs),
        )
        return shrink, finish, self._empty(splits, group.rows, group.columns, dtype=torch.float32)

    def _forward(self) -> Callable[..., tuple[Tensor, list[Tensor]]]:
        group, count = self._group, len(self._group.adapters)
        packs, sources = [replace(job, first=0) for job in self._of_b], _names("b")
        if group.joint:
            own = {adapter.layer: slot for slot, adapter in enumerate(group.adapters)}
            layers = range(len(group.out_features))
            packs = [replace(self._of_b[own.get(i, 0)], columns=group.columns) for i in layers]
            packs = [job if i in own else replace(job, rank=0) for i, job in enumerate(packs)]
            sources = [f"b{own.get(layer)}" for layer in range(_SLOTS)]
        packs = [replace(j, packed_column_stride=j.columns, packed_rank_stride=1) for j in packs]
        shrink, finish, new_partials = self._low_rank(self._of_a, packs)
        given = [*_names("a", count), *_names("b", count), *_names("packed", len(packs))]
        chain = Chain(
            ["x", "partials", "low", *given, *self._keys],
            [
                (shrink, ["x", "x", "x", *_names("a"), "keys", "partials"]),
                (finish, [*sources, *_names("packed"), "partials", "low"]),
            ],
        )
        allocators = [self._empty(job.width, job.columns) for job in packs]
        new_low = self._empty(group.rows, group.columns)

        def run(x: Tensor, matrices: Tensors, keys: Tensors) -> tuple[Tensor, list[Tensor]]:
            low, packed = new_low(), [new() for new in allocators]
            chain.run((x, new_partials(), low, *matrices, *packed, *keys), ())
            return low, packed

        return run

    def _backward(self, trains: bool) -> Callable[..., tuple[tuple[Tensor, Tensor], list[Tensor]]]:
        group, count, width = self._group, len(self._group.adapters), self._group.in_features
        packed_like = partial(replace, first=0, packed_column_stride=1, packed_rank_stride=width)
        packs = [packed_like(job, start=job.first * width) for job in self._of_a]
        shrink, finish, new_partials = self._low_rank(self._of_b, packs)
        steps = [
            (shrink, [*_names("grad"), *_names("b"), "none", "partials"]),
            (finish, [*_names("a"), "packed", "packed", "packed", "partials", "grad_low"]),
        ]
        names = ["partials", "grad_low", "packed"]
        names += [name for kind in ("grad", "a", "b") for name in _names(kind, count)]
        allocators = []
        if trains:
            matrices = [own.a for own in group.adapters] + [own.b for own in group.adapters]
            allocators = [self._empty(*matrix.shape, dtype=matrix.dtype) for matrix in matrices]
            names += [*_names("grad_a", count), *_names("grad_b", count), "x", "low", *self._keys]
            pointers = [name for kind in ("grad", "grad_a", "grad_b") for name in _names(kind)]
            steps.append((self._gradients(), [*pointers, "x", "low", "grad_low", "keys"]))
        chain = Chain(names, steps)
        new_low, new_packed = (
            self._empty(*s) for s in ((group.rows, group.columns), (group.columns, width))
        )

        def run(grads: Tensors, matrices: Tensors, kept: Tensors = ()) -> Any:
            term, found = (new_low(), new_packed()), [new() for new in allocators]
            chain.run((new_partials(), *term, *grads, *matrices, *found, *kept), ())
            return term, found

        return run

    def _gradients(self) -> Launch:
        activation, width = self._activation, self._group.in_features
        dense: dict[str, Any] = {
            "stride": width * (2 if activation else 1),
            "column_stride": 1,
            "rank_stride": width,
        }
        of_a = [replace(job, activation=activation, **dense) for job in self._of_a]
        of_b = [replace(job, column_stride=job.rank, rank_stride=1) for job in self._of_b]
        tile = tiles.gradient(max(job.columns for job in of_a), bool(activation))
        tiling, jobs = self._tiling(of_a, tile), _slots("A", of_a) | _slots("B", of_b)
        grid = sum(ceil_div(job.width, tile.block) for job in of_a + of_b), tiling.rank_blocks
        return self._launch(kernels.lora_adapter_gradients, grid, tile, TILE=tiling, **jobs)
