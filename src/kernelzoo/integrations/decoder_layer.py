"""A decoder layer whose norms are fused with the residual adds and the linear layers.

The layer's own `forward` runs on a lazy residual stream. An add waits until the norm after it is
called, so whatever else the layer does, such as scaling what it adds, stays as it is.
"""

import inspect
from functools import partial, wraps
from itertools import pairwise, product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from . import norms, projections
from .forwards import RECIPE, Shadowed, StandIn, View, innermost, redecorated, stock_class
from .lazy import Lazy, computed
from .probing import Failure, FakeChild, Mismatch, agree, observe, pattern, replica, unknown
from .residual import Residual, add_route, normed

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
    mlp: tuple[str, str] | None
    """The last of the `added` norms and the child that takes its result, which may be an MLP."""


class _Call(NamedTuple):
    name: str
    input: Any
    output: Tensor
    after_add: bool | None
    """None if the input is not the residual stream."""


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
    linears: tuple[str, ...] = ()
    if len(calls) > 1 and calls[0].after_add is False and calls[1].input is calls[0].output:
        found = getattr(layer, calls[1].name)._modules
        linears = tuple(name for name in _PROJECTIONS if found.get(name) is not None)
        attention = calls[1].name if linears else None
    added = tuple(name for name, after_add in on_stream.items() if after_add)
    if not (added or attention):
        raise Mismatch("none of its norms comes after a residual add or before the projections")
    pairs = [(a.name, b.name) for a, b in pairwise(calls) if a.after_add and b.input is a.output]
    return Recipe(tuple(on_stream), added, attention, linears, pairs[-1] if pairs else None)


def members(stock: Any) -> dict[str, Any]:
    body = innermost(stock)
    first = list(inspect.signature(body).parameters)[1]

    @wraps(body)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        x, args = (args[0], args[1:]) if args else (kwargs.pop(first), ())
        recipe = self._kernelzoo_recipe
        children = dict(self._modules)  # A view finds them faster than the module does.
        for name in recipe.norms:
            children[name] = StandIn(children[name], normed)
        if recipe.mlp and torch.is_grad_enabled() and not is_compiling():
            before, name = recipe.mlp
            mlp = children[name] = projections.ComputedMlp(children[name])
            children[before] = StandIn(self._modules[before], mlp.after)
        ahead = None
        if recipe.attention:
            norm, attention = self._modules[recipe.norms[0]], children[recipe.attention]
            ahead = projections.project(norm, attention, recipe.projections, x)
        if ahead is None:
            result = body(View(self, children), Residual(x), *args, **kwargs)
        else:
            stream = Residual(ahead[0])
            children[recipe.norms[0]] = StandIn(
                norm, lambda norm, x: ahead[1] if x is stream else normed(norm, x)
            )
            if is_compiling():  # It cannot trace changes to a module's members.
                view = View(attention, ahead[2])
                children[recipe.attention] = StandIn(view, type(attention).forward)
                result = body(View(self, children), stream, *args, **kwargs)
            else:
                with Shadowed(attention, ahead[2]):
                    result = body(View(self, children), stream, *args, **kwargs)
        return tuple(map(computed, result)) if type(result) is tuple else computed(result)

    return {"forward": redecorated(stock.forward, forward)}


def limit(layer: Any) -> str | None:
    recipe = layer._kernelzoo_recipe
    found = [
        f"the add before {name} is not fused, since that has hooks"
        for name in recipe.added
        if not add_route(layer._modules[name])
    ]
    norm, attention = layer._modules[recipe.norms[0]], layer._modules.get(recipe.attention)
    if recipe.attention and (reason := projections.limit(norm, attention, recipe.projections)):
        found.append(reason)
    return "; ".join(found) or None
