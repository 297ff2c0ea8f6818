"""A decoder layer whose norms are fused with the residual adds and the attention's projections.

The layer's own `forward` runs on a lazy residual stream. An add waits until the norm after it is
called, so whatever else the layer does, such as scaling what it adds, stays as it is.
"""

import inspect
from functools import partial, wraps
from itertools import product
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
from .probing import Failure, FakeChild, Mismatch, agree, observe, pattern, replica, unknown
from .wrappers import first_obstacle, is_plain_linear, only_watches_output, parallel_of

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "qkv_proj")
_MOST_BLOCKS = 4


class Recipe(NamedTuple):
    norms: tuple[str, ...]
    """The children that normalise the residual stream."""
    added: tuple[str, ...]
    """Those of them that come straight after an add."""
    attention: str | None
    """The child that takes the first norm's result, if it has `projections`."""
    projections: tuple[str, ...]


class _Call(NamedTuple):
    name: str
    input: Any
    output: Tensor
    after_add: bool | None
    """None if the input is not the residual stream."""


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
    return (
        isinstance(recipe, norms.Recipe)
        and bool(recipe.weight)
        and not (recipe.gate or recipe.cast)
    )


def recognise(layer: Any) -> Recipe:
    """A probe cannot know what the layer's blocks return, so it tries each likely form."""
    _, _, *others = inspect.signature(innermost(stock_class(layer))).parameters.values()
    required = {p.name: None for p in others if p.default is p.empty and "*" not in str(p)[:2]}
    tensors = {p.name: unknown() for p in others if "Tensor" in str(p.annotation)}
    blocks = [name for name, child in layer.named_children() if child._modules][:_MOST_BLOCKS]
    reasons = []
    for given in (required, required | tensors):
        for lengths in product((2, None, 3), repeat=len(blocks)):
            try:
                calls = _calls(layer, dict(zip(blocks, lengths, strict=True)), given)
            except Failure as reason:
                reasons.append(reason)
            else:
                return _recipe(layer, calls)
    raise reasons[-1]


def _calls(layer: Any, lengths: dict[str, int | None], given: dict[str, Any]) -> list[_Call]:
    """`lengths` are those of the tuples that some children return."""
    calls: list[_Call] = []

    def call(name: str, *args: Any, **kwargs: Any) -> Any:
        x, *others = *args, *kwargs.values()
        checked = others if _is_our_norm(layer._modules[name]) else [x, *others]
        if any(isinstance(value, Lazy) for value in checked):
            raise Mismatch(f"its {name} takes the residual stream, and is not a replaced norm")
        after_add = x.update is not None if isinstance(x, Residual) else None
        result = (computed(x) * len(name)).sin()
        calls.append(_Call(name, x, result, after_add))
        return (result,) * length if (length := lengths.get(name)) else result

    def run(start: Any, x: Tensor) -> Any:
        calls.clear()
        stand_ins = {n: FakeChild(child, partial(call, n)) for n, child in layer.named_children()}
        result = innermost(stock_class(layer))(replica(layer, True, stand_ins), start(x), **given)
        return computed(result[0] if isinstance(result, tuple) else result)

    x = pattern(1, 5, 8)
    if not agree(observe(partial(run, lambda x: x), x), observe(partial(run, Residual), x)):
        raise Mismatch("it changes the residual stream in place")
    return calls


def _recipe(layer: Any, calls: list[_Call]) -> Recipe:
    on_stream = {call.name: call.after_add for call in calls if call.after_add is not None}
    attention = None
    projections: tuple[str, ...] = ()
    if len(calls) > 1 and calls[0].after_add is False and calls[1].input is calls[0].output:
        found = getattr(layer, calls[1].name)._modules
        projections = tuple(name for name in _PROJECTIONS if found.get(name) is not None)
        attention = calls[1].name if projections else None
    added = tuple(name for name, after_add in on_stream.items() if after_add)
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
        children = dict(self._modules)  # A view finds them faster than the module does.
        for name in recipe.norms:
            children[name] = StandIn(children[name], _normed)
        route = recipe.attention and remembered(self, _projection_route(self, recipe, x))
        if route:
            x, normed, outputs = _project(self, recipe, x, route[0])
            stream = Residual(x)
            children[recipe.norms[0]]._function = partial(_known, stream, normed, _normed)
            with shadowed(children[recipe.attention], outputs):
                result = body(View(self, children), stream, *args, **kwargs)
        else:
            result = body(View(self, children), Residual(x), *args, **kwargs)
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
    if RECIPE not in norm.__dict__:  # It has been replaced since the layer was patched.
        return False
    if is_unhooked(norm):
        return True
    parallel = parallel_of(norm)
    return parallel if parallel and parallel.style == "sequence" else False


def _projection_route(layer: Any, recipe: Any, x: Tensor) -> tuple[Any] | None:
    """Return, in a tuple, the process group that splits the heads. None is for no fusion."""
    if not (is_eager([x]) and x.requires_grad and torch.is_grad_enabled()):
        return None
    norm, attention = layer._modules[recipe.norms[0]], layer._modules[recipe.attention]
    linears, group = [attention._modules[name] for name in recipe.projections], None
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
    attention = layer._modules[recipe.attention]
    if _add_route(layer._modules[recipe.norms[0]]) is not True:
        return f"{recipe.norms[0]} has hooks"
    if not only_watches_output(attention):
        return f"{recipe.attention} has hooks"
    if obstacle := first_obstacle(attention, recipe.projections, bias=True):
        return obstacle
    first, *others = (parallel_of(attention._modules[name]) for name in recipe.projections)
    by_heads = first is None or (
        first.splits_output and first.local and first.given == (dtensors().Replicate(),)
    )
    return None if by_heads and others == [first] * len(others) else "they are not split by heads"


def _project(layer: Any, recipe: Any, x: Tensor, group: Any) -> tuple[Tensor, Tensor, Any]:
    """Return the residual, the normed values, and stand-ins that give each projection of those."""
    attention = layer._modules[recipe.attention]
    linears = [attention._modules[name] for name in recipe.projections]
    weights = [*[linear.weight for linear in linears], *[linear.bias for linear in linears]]
    if group is not None:
        weights = [*map(_local, weights)]
    settings = _settings(layer._modules[recipe.norms[0]])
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
        if not _add_route(layer._modules[name])
    ]
    if recipe.attention and (obstacle := _projection_obstacle(layer, recipe)):
        found.append(f"the projections are not fused with their norm, since {obstacle}")
    return "; ".join(found) or None
