"""Recognise a gated MLP by what it computes, and run it on our kernels."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import gelu, silu

from ..linear.records import Layer
from ..mlp.activation_ops import gated_activation
from ..mlp.ops import gated_mlp
from ..runtime.dispatch import is_unhooked
from ..runtime.recompute import remembered, remembered_if_any
from ..runtime.sharding import dtensors
from ..scaled_mm.ops import fp8_gated_mlp
from . import adapters, fp8_linears
from .forwards import RECIPE, positional, stock_class
from .probing import Mismatch, first_match, parameter_names, pattern, replica
from .wrappers import (
    computes_the_same,
    first_obstacle,
    parallel_of,
    plain_parameters,
)

FORMULAS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
    "gelu": gelu,
}
_NAMED = ("MLP", "Mlp", "FeedForward")


class Recipe(NamedTuple):
    activation: str
    linears: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    """Or two names, if one layer computes the gate and up values side by side."""
    gate_first: bool = True
    others: tuple[tuple[str, type], ...] = ()
    """The children that the fused op does the work of, such as the activation."""


def is_candidate(module: Module) -> bool:
    linears = len(_linears(module))
    if type(module).__name__.endswith(_NAMED) or "down_proj" in module._modules:
        return linears > 0
    forward = stock_class(module).forward
    return (
        linears in (2, 3) and forward is not Module.forward and len(parameter_names(forward)) == 2
    )


def _linears(module: Module) -> dict[str, Any]:
    """Those of other libraries count too: they are called, and only the activation is ours."""
    return {
        name: child
        for name, child in module.named_children()
        if hasattr(child, "in_features") and hasattr(child, "out_features")
    }


def recognise(mlp: Any, forward: Callable[..., Any] | None = None) -> Recipe:
    forward, linears = forward or stock_class(mlp).forward, _linears(mlp)
    if len(parameter_names(forward)) != 2:
        raise Mismatch("its forward takes more than the hidden states")
    others = tuple(
        (name, type(child)) for name, child in mlp.named_children() if name not in linears
    )
    reasons = []
    for names in _roles(linears):
        x = pattern(1, 4, linears[names[0]].in_features) * 1e4
        inputs = x, *gate_and_up(linears[names[-1]].in_features)
        for gate_first in (True, False)[: 4 - len(names)]:
            recipe = Recipe("", names, gate_first, others)
            try:
                theirs = [partial(_on_stand_ins, mlp, forward, recipe, x, t) for t in (True, False)]
                found = activation_of(theirs, partial(_formula, x), inputs)
                return recipe._replace(activation=found)
            except Mismatch as reason:
                reasons.append(reason)
    raise next(
        iter(reasons), Mismatch("its linear layers are not just a gate, an up and a down one")
    )


def _roles(linears: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    """Yield each order of the layers in which their sizes fit."""
    for names in permutations(linears) if len(linears) in (2, 3) else ():
        *first, down = (linears[name] for name in names)
        width = down.in_features * (2 if len(first) == 1 else 1)
        if all((n.in_features, n.out_features) == (first[0].in_features, width) for n in first):
            yield names


def gate_and_up(width: int) -> tuple[Tensor, Tensor]:
    """The first row shows the activation's shape. The others reach a clamp on either value."""
    gate, up = pattern(4, width, seed=1), pattern(4, width, seed=2)
    gate[0] = torch.linspace(-2.7, 5, width, dtype=torch.float32)
    gate[1] *= 1e5
    gate[2:], up[2], up[3] = gate[2:].abs(), up[2].abs() * 1e5, up[3].abs() * -1e5
    gate[1, 0] = 1e5
    return gate[None], up[None]


def activation_of(
    theirs: Sequence[Callable[..., Any]], formula: Callable[..., Tensor], inputs: Sequence[Tensor]
) -> str:
    """Return the activation with which `formula(activation, *inputs)` equals all of `theirs`."""
    formulas = {name: partial(formula, activation) for name, activation in FORMULAS.items()}
    if name := first_match(theirs, formulas, inputs):
        return name
    raise Mismatch("it computes something other than SiLU or GELU of the gate, times up")


def _project(original: Tensor, values: Tensor, x: Tensor) -> Tensor:
    """A stand-in for a projection. It gives `values` only if x reaches it unchanged."""
    return values * (x / original).mean(-1, keepdim=True)


def _down(hidden: Tensor) -> Tensor:
    return 2 * hidden.flip(-1)


def _on_stand_ins(
    mlp: Module, forward: Any, recipe: Recipe, original: Tensor, training: bool, *inputs: Tensor
) -> Any:
    x, *values = inputs
    if len(recipe.linears) == 2:
        values = [torch.cat(values if recipe.gate_first else values[::-1], -1)]
    stand_ins = [*(partial(_project, original, value) for value in values), _down]
    return forward(replica(mlp, training, dict(zip(recipe.linears, stand_ins, strict=True))), x)


def _formula(original: Tensor, activation: Any, x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return _down(activation(_project(original, gate, x)) * _project(original, up, x))


def members(stock: Any) -> dict[str, Any]:
    return {"forward": positional(stock, run)}


def run(mlp: Any, recipe: Recipe, x: Tensor) -> Any:
    linears = [mlp._modules[name] for name in recipe.linears]
    plain = plain_parameters(linears)
    route = remembered(mlp, _route(mlp, recipe, linears, plain))
    if route == "stock":
        return stock_class(mlp).forward(mlp, x)
    if route == "activation":
        if tensors := _in_fp8(recipe, linears, x):
            return fp8_gated_mlp(x, *tensors, activation=recipe.activation)
        if layers := remembered_if_any(mlp._modules, as_block(linears, x)):
            return adapters.fused(layers, x, recipe.activation)[0]
        gate, up = _gate_and_up(
            recipe, [adapters.call_adapted(each, x) for each in linears[:-1]], -1
        )
        if gate.dtype != up.dtype:  # One of them has an adapter in a wider dtype.
            dtype = torch.promote_types(gate.dtype, up.dtype)
            gate, up = gate.to(dtype), up.to(dtype)
        return adapters.call_adapted(linears[-1], gated_activation(gate, up, recipe.activation))
    *first, down = plain[: len(linears)] if plain else [linear.weight for linear in linears]
    weights = *_gate_and_up(recipe, first, 0), down
    if route == "fused":
        return gated_mlp(x, *weights, activation=recipe.activation)
    column, row = route
    return row.leave(gated_mlp(column.enter(x), *weights, activation=recipe.activation))


def _in_fp8(recipe: Recipe, linears: list[Any], x: Tensor) -> list[Tensor] | None:
    """Return the weights and scales of `fp8_gated_mlp`, if that can take the layers' place."""
    layers = fp8_linears.fusable(linears, x, together=len(linears) - 1)
    if layers is None or any([layer.bias is not None for layer in layers]):  # noqa: C419
        return None
    pair = layers[:2] if len(layers) == 3 else fp8_linears.halves(layers[0])
    if pair is None:
        return None
    gate, up = pair if recipe.gate_first else pair[::-1]
    return [*gate[:2], *up[:2], *layers[-1][:2]]


def _gate_and_up(recipe: Recipe, tensors: list[Tensor], axis: int) -> tuple[Tensor, Tensor]:
    first, second = tensors if len(tensors) == 2 else tensors[0].chunk(2, axis)
    return (first, second) if recipe.gate_first else (second, first)


def _route(mlp: Any, recipe: Recipe, linears: list[Any], plain: list[Any] | None) -> Any:
    """Return a route's name, or the tensor parallelism of the first and the last layer.

    Adapters that can be fused are found later, among those with the route "activation".
    """
    if _changed_child(mlp, recipe):
        return "stock"
    if plain:
        return "fused" if all(bias is None for bias in plain[len(linears) :]) else "activation"
    if adapters.is_adapted(linears[0]):
        return "activation"
    if len(linears) == 3 and not first_obstacle(mlp, recipe.linears):
        gate, up, down = [parallel_of(linear) for linear in linears]
        by_columns = gate and gate == up and gate.style == "column" and gate.splits_output
        if by_columns and down and down.style == "row" and down.given == (dtensors().Shard(-1),):
            return gate, down
    return "activation"


def as_block(linears: list[Any], x: Tensor) -> list[Layer] | None:
    layers = adapters.layers_for(linears, x) if len(linears) == 3 else None
    return layers if layers and layers[0].bias is layers[1].bias is layers[2].bias is None else None


def replaceable(mlp: Any) -> Recipe | None:
    """Return the recipe of a replaced MLP, if a call of it would do nothing but that."""
    recipe = vars(mlp).get(RECIPE)
    fits = type(recipe) is Recipe and is_unhooked(mlp) and not _changed_child(mlp, recipe)
    return recipe if fits else None


def _changed_child(mlp: Any, recipe: Recipe) -> str | None:
    for name, kind in recipe.others:
        child = mlp._modules[name]
        if not (is_unhooked(child) or computes_the_same(child)) or type(child) is not kind:
            return name
    return None


def limit(mlp: Any) -> str | None:
    recipe = mlp._kernelzoo_recipe
    if name := _changed_child(mlp, recipe):
        return f"it runs its own forward, since {name} has hooks or has been replaced"
    linears = [mlp._modules[name] for name in recipe.linears]
    if any(map(adapters.is_adapted, linears)):
        return _adapters_limit(mlp, recipe, linears)
    if all(map(fp8_linears.is_patched, linears)):
        if mlp.training or _in_fp8(recipe, linears, torch.empty(0)):
            return None  # In training mode, the layers have their own report.
        return "its FP8 layers run one by one, since they have hooks, biases or unlike scales"
    obstacle = first_obstacle(mlp, recipe.linears)
    split = not obstacle and any(map(parallel_of, linears))
    if split and _route(mlp, recipe, linears, None) == "activation":
        obstacle = "its layers are not split by columns and then by rows"
    return obstacle and f"only the activation is fused, since {obstacle}"


def _adapters_limit(mlp: Any, recipe: Recipe, linears: list[Any]) -> str | None:
    if reason := adapters.unfused(mlp, recipe.linears):
        return f"the activation is fused but not every adapter, since {reason}"
    reasons = [f"{recipe.linears[0]} is both the gate and the up layer"] * (len(linears) == 2)
    for name, layer in zip(recipe.linears, map(adapters.read, linears), strict=True):
        if isinstance(layer, str) or layer.bias is not None:
            reasons.append(f"{name} {layer if isinstance(layer, str) else 'has a bias'}")
    return (
        f"the activation is fused apart from the adapters, since {reasons[0]}" if reasons else None
    )
