"""Bound launches of the kernels round the GEMMs: routing, quantising and combining."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..fp8 import quantize_launch
from ..fp8.quantize_launch import Quantize, Rows
from ..runtime.device import Device
from ..runtime.dispatch import empty
from ..runtime.launcher import Launch
from ..runtime.sizes import ceil_div, power_of_two
from . import routing_kernels, tiles
from .formats import GROUP, Batches, Tokens
from .formulas import BOUNDS_HEADER, ENTRY, HEADER
from .specs import Tile


class Routing(NamedTuple):
    """What the projections are told. `formulas` explains the terms."""

    table: Tensor
    counts: Tensor
    """The rows in use, as `quantize_kernels` takes them."""
    tokens: Tensor | None = None
    positions: Tensor | None = None
    ids: Tensor | None = None
    """Given where the projections route for themselves."""
    expert_map: Tensor | None = None
    row_weights: Tensor | None = None
    """This and `bounds` are for a backward pass."""
    bounds: Tensor | None = None


class Router(NamedTuple):
    run: Callable[[Any], Routing]
    rows: int
    capacity: int
    """The rows of one batch."""
    most_tiles: int
    constants: dict[str, int]


def _integers(count: int, place: torch.device) -> Callable[[], Tensor]:
    return empty((count,), torch.int32, place)


def load_of(tokens: Tokens, experts: int) -> tiles.Load:
    slots, known = tokens.topk_ids.numel(), tokens.shared_by(experts)
    in_use = min(experts, ceil_div(slots * experts, known))
    return tiles.Load(ceil_div(slots, known), in_use, tokens.x.element_size())


def router(
    device: Device,
    tokens: Tokens,
    experts: int,
    tile: Tile,
    alone: bool,
    ordered: bool = False,
    backward: bool = False,
) -> Router:
    """If the projections route `alone`, this only allocates. Their rows are always `ordered`."""
    slots, place = tokens.topk_ids.numel(), tokens.x.device
    known = experts if tokens.expert_map is None else len(tokens.expert_map)
    constants = {"slots": slots, "GLOBAL": known, "TOP_K": tokens.topk_ids.shape[1]}
    most_tiles = min(slots, slots // tile.rows + experts)
    new_rows = _integers(slots, place)
    new_table = _integers(HEADER.value + ENTRY.value * most_tiles, place)
    if alone:

        def allocate(tokens: Tokens) -> Routing:
            table = new_table()
            return Routing(table, table, None, new_rows(), tokens.topk_ids, tokens.expert_map)

        return Router(allocate, slots, slots, slots, constants)

    block, warps = tiles.routing_block(slots)
    blocks, bins = ceil_div(slots, block), max(32, power_of_two(experts))
    common: dict[str, Any] = constants | {"EXPERTS": experts, "BINS": bins, "BLOCK": block}
    route = Launch(
        routing_kernels.moe_route,
        (blocks,),
        device,
        warps=warps,
        TILE=tile,
        COUNTED=blocks > 1,
        **common,
    )
    del common["TOP_K"]
    count = Launch(routing_kernels.moe_count, (blocks,), device, warps=warps, **common)
    new_counts = _integers((1 + routing_kernels.SPARE_ROWS.value) * blocks * bins, place)
    new_bitmaps = _integers(blocks * bins * block // 32, place)
    new_bounds = _integers(BOUNDS_HEADER.value + bins, place)
    new_weights = empty((slots,), torch.float32, place)

    def run(tokens: Tokens) -> Routing:
        positions, row_tokens, table = new_rows(), new_rows(), new_table()
        bitmaps = new_bitmaps() if ordered or backward else None
        inputs = tokens.topk_ids, tokens.expert_map, new_counts(), positions, bitmaps
        if blocks > 1:
            count.run(*inputs)
        if not backward:
            route.run(*inputs, row_tokens, table, None, None, None)
            return Routing(table, table, row_tokens, positions)
        weights, bounds = new_weights(), new_bounds()
        route.run(*inputs, row_tokens, table, tokens.topk_weights, weights, bounds)
        return Routing(table, table, row_tokens, positions, row_weights=weights, bounds=bounds)

    return Router(run, slots, slots, most_tiles, constants)


def batch_router(device: Device, batches: Batches, tile: Tile) -> Router:
    experts, capacity, _ = batches.x.shape
    room = experts * ceil_div(capacity, tile.rows)
    most_tiles = min(room, batches.most_rows // tile.rows + experts)
    new_table = _integers(HEADER.value + ENTRY.value * room, batches.x.device)
    route = Launch(
        routing_kernels.moe_route_batches,
        (experts,),
        device,
        warps=4,
        capacity=capacity,
        BINS=max(32, power_of_two(experts)),
        BLOCK=128,
        TILE=tile,
    )

    def run(batches: Batches) -> Routing:
        route.run(batches.counts, table := new_table())
        return Routing(table, batches.counts)

    unused = {"slots": 0, "GLOBAL": 0, "TOP_K": 0}
    return Router(run, experts * capacity, capacity, most_tiles, unused)


def quantizer(device: Device, x: Rows, scaling: str) -> Quantize:
    """`scaling` is that of `Weights`, or "static"."""
    if scaling in ("tensor", "static"):
        return quantize_launch.per_tensor(device, x, static=scaling == "static")
    rows, columns = x.shape
    width = GROUP if scaling == "group" else columns
    return quantize_launch.per_block(device, x, (1, width), (rows, ceil_div(columns, width)))


def combiner(
    device: Device, tokens: int, top_k: int, width: int, early: bool = False
) -> Callable[..., None]:
    """Takes the rows, the slots' positions among them, their weights or None, and the output."""
    block, warps = tiles.combining_block(device, tokens, width)
    return Launch(
        routing_kernels.moe_combine,
        (tokens * ceil_div(width, block),),
        device,
        warps=warps,
        TOP_K=top_k,
        WIDTH=width,
        SLOTS=min(power_of_two(top_k), 8),
        BLOCK=block,
        EARLY=early,
    ).run
