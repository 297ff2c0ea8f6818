"""A decoder layer whose norms are fused with the residual adds and the attention's projections.

The layer's own `forward` runs on a lazy residual stream. An add waits until the norm after it is
called, so whatever else the layer does, such as scaling what it adds, stays as it is.
"""

import inspect
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..norm.ops import add_rms_norm
from ..norm.projections import normed_projections
from ..runtime.dispatch import autocasting, is_eager, is_unhooked
from ..runtime.recompute import remembered
from ..runtime.sharding import dtensors, is_dtensor
from . import norms
from .forwards import RECIPE, StandIn, View, innermost, redecorated, shadowed, stock_class
from .lazy import Lazy, computed
from .probing import Mismatch, agree, observe, pattern, replica
from .wrappers import first_obstacle, is_plain_linear, only_watches_output, parallel_of

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "qkv_proj")


class Recipe(NamedTuple):
    norms: tuple[str, ...]
    """The children that normalise the residual stream."""
    added: tuple[str, ...]
    """Those of them that come straight after an add."""
    attention: str | None
    """The child that takes the first norm's result, if it has `projections`."""
    projections: tuple[str, ...]


class Residual(Lazy):
    """The residual stream, perhaps with an update that is still to be added."""

    def __init__(self, stream: Tensor, update: Tensor | None = None) -> None:
        self.stream, self.update = stream, update

    def value(self) -> Tensor:
        if self.update is not None:
            self.stream, self.update = self.stream + self.update, None
        return self.stream

    def record(self, name: str, *operands: Any) -> "Residual | None":
        if name == "add" and isinstance(operands[0], Tensor):
            return Residual(self.value(), operands[0])
        return None


def is_candidate(module: Module) -> bool:
    return any(map(_is_our_norm, module.children())) and len(module._modules) > 2


def _is_our_norm(module: Module) -> bool:
    recipe = vars(module).get(RECIPE)
    return isinstance(recipe, norms.Recipe) and recipe.weight is not None and recipe.gate is None


def recognise(layer: Any) -> Recipe:
    forward, x = innermost(stock_class(layer)), pattern(2, 2, 8)
    _, _, *others = inspect.signature(forward).parameters.values()
    required = {p.name: None for p in others if p.default is p.empty and "*" not in str(p)}
    calls: list[tuple[str, Any, Tensor]] = []

    def child(name: str, module: Module, *args: Any, **kwargs: Any) -> Tensor:
        given = [*args, *kwargs.values()]
        if any(isinstance(value, Lazy) for value in given[_is_our_norm(module) :]):
            raise Mismatch(f"its {name} takes the residual stream, and is not a replaced norm")
        pending = isinstance(given[0], Residual) and (given[0].update is not None)
        # Two rows, so that a caller may also unpack it as an output and the attention weights.
        result: Tensor = (computed(given[0]) * len(name)).sin()
        calls.append((name, pending if isinstance(given[0], Residual) else given[0], result))
        return result

    def run(start: Any, x: Tensor) -> Any:
        calls.clear()
        stand_ins = {n: StandIn(c, partial(child, n)) for n, c in layer.named_children()}
        result = forward(replica(layer, True, stand_ins), start(x), **required)
        return computed(result[0] if isinstance(result, tuple) else result)

    if not agree(observe(partial(run, lambda x: x), x), observe(partial(run, Residual), x)):
        raise Mismatch("it changes the residual stream in place")
    on_stream = {name: seen for name, seen, _ in calls if isinstance(seen, bool)}
    attention = None
    projections: tuple[str, ...] = ()
    if len(calls) > 1 and calls[0][1] is False and calls[1][1] is calls[0][2]:
        found = getattr(layer, calls[1][0])._modules
        projections = tuple(name for name in _PROJECTIONS if found.get(name) is not None)
        attention = calls[1][0] if projections else None
    added = tuple(name for name, pending in on_stream.items() if pending)
    if not (added or attention):
        raise Mismatch("none of its norms comes after a residual add or before the projections")
    return Recipe(tuple(on_stream), added, attention, projections)


def members(stock: Any) -> dict[str, Any]:
    body = innermost(stock)
    first = list(inspect.signature(body).parameters)[1]

    @wraps(body)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        x, args = (args[0], args[1:]) if args else (kwargs.pop(first), ())
        recipe = self._kernelzoo_recipe
        stand_ins = {name: StandIn(getattr(self, name), _normed) for name in recipe.norms}
        route = recipe.attention and remembered(self, _projection_route(self, recipe, x))
        if route:
            x, normed, outputs = _project(self, recipe, x, route[0])
            stream = Residual(x)
            stand_ins[recipe.norms[0]]._function = partial(_known, stream, normed, _normed)
            with shadowed(getattr(self, recipe.attention), outputs):
                result = body(View(self, stand_ins), stream, *args, **kwargs)
        else:
            result = body(View(self, stand_ins), Residual(x), *args, **kwargs)
        return tuple(map(computed, result)) if type(result) is tuple else computed(result)

    return {"forward": redecorated(stock.forward, forward)}


def _settings(norm: Any) -> tuple[Tensor, float, float]:
    recipe = norm._kernelzoo_recipe
    return getattr(norm, recipe.weight), getattr(norm, recipe.eps), recipe.offset


def _normed(norm: Any, x: Any) -> Any:
    if not isinstance(x, Residual) or x.update is None or x.update.shape != x.stream.shape:
        return norm(computed(x))
    route = remembered(norm, _add_route(norm))
    if not route:
        return norm(x.value())
    update, stream, (weight, eps, offset) = x.update, x.stream, _settings(norm)
    if update.dtype != stream.dtype and not torch.is_autocast_enabled(update.device.type):
        dtype = torch.promote_types(update.dtype, stream.dtype)
        update, stream = update.to(dtype), stream.to(dtype)
    if route is True:
        normed, summed = add_rms_norm(update, stream, weight, eps, weight_offset=offset)
    else:
        rows = route.enter(update), route.enter(stream)
        normed, whole = add_rms_norm(*rows, weight, eps, weight_offset=offset)
        normed, summed = route.leave(normed), whole if is_dtensor(stream) else _local(whole)
    x.stream, x.update = summed, None
    return normed


def _local(tensor: Any) -> Any:
    return tensor.to_local() if is_dtensor(tensor) else tensor


def _add_route(norm: Any) -> Any:
    """Return whether the add is fused, or the sequence parallelism under which it is."""
    if not hasattr(norm, RECIPE):  # It has been replaced since the layer was patched.
        return False
    if is_unhooked(norm):
        return True
    parallel = parallel_of(norm)
    return parallel if parallel and parallel.style == "sequence" else False


def _projection_route(layer: Any, recipe: Any, x: Tensor) -> tuple[Any] | None:
    """Return, in a tuple, the process group that splits the heads. None is for no fusion."""
    if not (is_eager([x]) and x.requires_grad and torch.is_grad_enabled()):
        return None
    norm, attention = getattr(layer, recipe.norms[0]), getattr(layer, recipe.attention)
    linears, group = [getattr(attention, name) for name in recipe.projections], None
    if not all(is_plain_linear(linear, bias=True) for linear in linears):
        parallel = parallel_of(linears[0])
        if parallel is None or _projection_obstacle(layer, recipe):
            return None
        group = parallel.mesh.get_group()
    elif not (_add_route(norm) is True and only_watches_output(attention)):
        return None
    weight = _settings(norm)[0]
    dtypes = {x.dtype, weight.dtype, *[linear.weight.dtype for linear in linears]}
    if autocasting():
        dtypes.add(torch.get_autocast_dtype(x.device.type))
    return (group,) if len(dtypes) == 1 and is_eager([weight]) else None


def _projection_obstacle(layer: Any, recipe: Any) -> str | None:
    attention = getattr(layer, recipe.attention)
    if _add_route(getattr(layer, recipe.norms[0])) is not True:
        return f"{recipe.norms[0]} has hooks"
    if not only_watches_output(attention):
        return f"{recipe.attention} has hooks"
    if obstacle := first_obstacle(attention, recipe.projections, bias=True):
        return obstacle
    first, *others = (parallel_of(getattr(attention, name)) for name in recipe.projections)
    by_heads = first is None or (
        first.splits_output and first.local and first.given == (dtensors().Replicate(),)
    )
    return None if by_heads and others == [first] * len(others) else "they are not split by heads"


def _project(layer: Any, recipe: Any, x: Tensor, group: Any) -> tuple[Tensor, Tensor, Any]:
    """Return the residual, the normed values, and stand-ins that give each projection of those."""
    attention = getattr(layer, recipe.attention)
    linears = [getattr(attention, name) for name in recipe.projections]
    weights = [*[linear.weight for linear in linears], *[linear.bias for linear in linears]]
    if group is not None:
        weights = [*map(_local, weights)]
    settings = _settings(getattr(layer, recipe.norms[0]))
    x, normed, *outputs = normed_projections(x, *settings, group, *weights)
    stand_ins = {
        name: StandIn(linear, partial(_known, normed, output, Module.__call__))
        for name, linear, output in zip(recipe.projections, linears, outputs, strict=True)
    }
    return x, normed, stand_ins


def _known(expected: Any, result: Tensor, otherwise: Any, child: Module, x: Any) -> Any:
    """A backward hook hands on an alias of its module's input."""
    is_alias = type(x) is type(expected) is Tensor and x.requires_grad and x is not expected
    return result if x is expected or (is_alias and x.is_set_to(expected)) else otherwise(child, x)


def limit(layer: Any) -> str | None:
    recipe = layer._kernelzoo_recipe
    found = [
        f"the add before {name} is not fused, since that has hooks"
        for name in recipe.added
        if not _add_route(getattr(layer, name))
    ]
    if recipe.attention and (obstacle := _projection_obstacle(layer, recipe)):
        found.append(f"the projections are not fused with their norm, since {obstacle}")
    return "; ".join(found) or None
