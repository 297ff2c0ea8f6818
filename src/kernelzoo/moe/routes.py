"""The steps of a mixture of experts on either device. Each function takes examples, and plans.

A plan holds for tensors with the examples' shapes, strides and dtypes, and with x and the weights
aligned as they are. `Tokens` and `Batches` are `dense`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from ..fp8.quantize_launch import Quantize, Rows
from ..runtime.device import describe
from ..runtime.layout import aligned
from ..runtime.plans import Planned
from . import backward as backward_launch
from . import launch, portable, projections, tiles
from .formats import Batches, Tokens, Weights

Plan = TypeVar("Plan")


def planned(route: Callable[..., Plan], *examples: Any) -> Plan:
    """Return `route(*examples)`, which runs once for each kind of examples, and of their fields."""
    fields = [f for e in examples for f in (e if isinstance(e, tuple) else (e,))]
    tensors = tuple(field for field in fields if isinstance(field, Tensor))
    rest = [("aligned", aligned(f)) if isinstance(f, Tensor) else f for f in fields]
    made: list[Plan] = _shelf.run(tensors, route, *rest)
    if not made:
        made.append(route(*examples))
    return made[0]


@Planned
def _shelf(tensors: tuple[Tensor, ...], *key: object) -> Callable[..., list[Any]]:
    made: list[Any] = []
    return lambda *tensors: made


def quantize(x: Tensor, scaling: str) -> Quantize:
    device = describe(x.device)
    if device is None or x.numel() == 0:
        return lambda x, static, counts: portable.quantize(x, scaling, static)
    return launch.quantizer(device, Rows(x.device, tuple(x.shape), x.stride(0)), scaling)


def combined(rows: Tensor, positions: Tensor, weights: Tensor | None) -> Tensor:
    """Return each token's sum of the rows at its `positions`, of which -1 adds zero."""
    out = rows.new_empty((len(positions), rows.shape[-1]))
    if 0 in (positions.numel(), rows.numel()):
        return out.zero_()
    rows, positions = rows.flatten(0, -2).contiguous(), positions.contiguous()
    weights = None if weights is None else weights.contiguous()
    planned(_combine, positions, weights, out)(rows, positions, weights, out)
    return out


def _combine(positions: Tensor, weights: Tensor | None, out: Tensor) -> Callable[..., None]:
    if (device := describe(out.device)) is None:
        return portable.combine
    return launch.combiner(device, len(out), positions.shape[1], out.shape[1])


def standard(tokens: Tokens, weights: Weights, keep: bool = False) -> Callable[..., object]:
    """The plan also takes an output for each token's weighted sum.

    After that comes one for the rows' gate and up values if it is to `keep` them, or else None.
    """
    slots, experts = tokens.topk_ids.numel(), len(weights.w1)
    if 0 in (slots, weights.w2.numel()):
        return lambda tokens, weights, out, projected: out.zero_()
    if (device := describe(tokens.x.device)) is None:
        return portable.standard
    load = launch.load_of(tokens, experts)
    specs = projections.gemms(tokens.x.stride(0), tokens.scale, weights)
    up, down = projections.pick_tiles(device, load, specs, tokens.x, weights, tokens.dtype)
    alone = tiles.self_routed(load, slots, up, specs[0])
    router = launch.router(device, tokens, experts, up, alone, ordered=keep)
    project = projections.bind(device, router, specs, (up, down), weights, tokens.dtype)
    (count, width), top_k = tokens.x.shape, tokens.topk_ids.shape[1]
    add_up = launch.combiner(device, count, top_k, width, early=True)

    def run(tokens: Tokens, weights: Weights, out: Tensor, projected: Tensor | None) -> None:
        routing = router.run(tokens)
        rows = project(tokens.x, tokens.scale, weights, routing, projected)
        add_up(rows, routing.positions, tokens.topk_weights, out)

    return run


def backward(
    tokens: Tokens, weights: Weights, grad: Tensor, wanted: Sequence[bool], overwrite: bool
) -> backward_launch.Backward:
    """See `backward.bind`."""
    device = describe(grad.device)
    if device is None or 0 in (tokens.topk_ids.numel(), weights.w2.numel()):
        return partial(portable.backward if device is None else portable.zeros, wanted=wanted)
    return backward_launch.bind(device, tokens, weights, grad, wanted, overwrite)


def batched(batches: Batches, weights: Weights) -> Callable[[Batches, Weights], Tensor]:
    """The plan returns each row's result, unweighted, in the shape of the batches."""
    shape = batches.x.shape
    if 0 in (shape.numel(), weights.w2.numel()):
        return lambda batches, weights: batches.x.new_zeros(shape, dtype=batches.dtype)
    if (device := describe(batches.x.device)) is None:
        return portable.batched
    load = tiles.Load(max(1, batches.expected), shape[0], batches.x.element_size())
    specs = projections.gemms(shape[2], batches.scale, weights)
    up, down = projections.pick_tiles(device, load, specs, batches.x, weights, batches.dtype)
    router = launch.batch_router(device, batches, up)
    project = projections.bind(device, router, specs, (up, down), weights, batches.dtype)
    return lambda b, weights: project(b.x, b.scale, weights, router.run(b), None).view(shape)
