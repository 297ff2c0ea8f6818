"""Recognise an attention layer's rotary embedding by what it computes, and put ours in its place.

The layer keeps its own `forward`. That code runs over other globals, so other models are untouched.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from ..rotary.ops import rope, rope_unpromoted
from ..runtime.fast_paths import warn_once
from .forwards import innermost, redecorated, stock_class, with_globals
from .probing import Mismatch, agree, attempt, observe, pattern

Function = Callable[..., Any]

_AXIS = "unsqueeze_dim"
_WIDTH = 16


class Recipe(NamedTuple):
    names: tuple[str, ...]
    """The function's parameters: one or two tensors of heads, cos, sin, and any others."""
    axis: int
    """Where the tables get their axis for the heads, unless a caller says otherwise."""
    layouts: tuple[tuple[int, int], ...]
    """The tables' numbers of axes, each with an `axis`, that were checked."""
    half_tables: bool
    """Whether the tables hold each angle once, and not once for each half of a head."""
    promotes: bool


def is_candidate(module: Module) -> bool:
    return bool(rotary_functions(stock_class(module)))


def rotary_functions(stock: type) -> dict[str, Any]:
    forward = innermost(stock)
    names = forward.__code__.co_names if inspect.isfunction(forward) else ()
    found = {n: forward.__globals__.get(n) for n in names if "rotary" in n or "rope" in n}
    return {n: f for n, f in found.items() if callable(f) and n.startswith(("apply", "_apply"))}


def recognise(attention: Module) -> None:
    """All of its rotary functions must fit, since a setting may choose among them."""
    for name, function in rotary_functions(stock_class(attention)).items():
        try:
            recognise_function(function)
        except Mismatch as reason:
            raise Mismatch(f"of its {name}: {reason}") from reason


@cache
def recognise_function(function: Any) -> Recipe:
    function = getattr(function, "forward", function)  # `kernels` makes a module of it.
    parameters = inspect.signature(function).parameters
    names = tuple(parameters)
    count = names.index("cos") if "cos" in names else 0
    if count not in (1, 2) or names[count + 1 : count + 2] != ("sin",):
        raise Mismatch("it does not take heads, cos and sin")
    default = parameters[_AXIS].default if _AXIS in names else 1
    layouts, halves, promotes = [], {False, True}, True
    for (axes, axis), width in product(((3, 1), (3, 2), (2, 0)), (_WIDTH, 8, 4)):
        if _AXIS not in names and axis != default:
            continue
        heads = [pattern(2, 3, 5, _WIDTH, seed=seed) * 1e4 for seed in range(count)]
        shape = (2, 3 if axis == 2 else 5, width)[-axes:]
        cos, sin = pattern(*shape, seed=3), pattern(*shape, seed=4)
        theirs = partial(_call, function, cos, sin, {_AXIS: axis} if _AXIS in names else {})
        try:
            seen = observe(theirs, *heads)
        except Mismatch:  # Then no model gives it such tables.
            continue
        halves = {
            half
            for half in halves
            if width * (1 + half) <= _WIDTH
            and agree(seen, observe(partial(_formula, cos, sin, axis, half), *heads))
        }
        if count == 2 and parameters[names[1]].default is None:  # A caller may give only q.
            alone = observe(lambda q, theirs=theirs: theirs(q, None), heads[0])
            halves = halves if agree(alone, seen[::2]) else set()
        layouts.append((axes, axis))
        result = attempt(theirs, *[tensor.bfloat16() for tensor in heads])
        promotes = (result[0] if count == 2 else result).dtype == torch.float32
    if len(halves) != 1 or (3, default) not in layouts:
        raise Mismatch("it pairs other values than Llama's does, or takes other shapes")
    return Recipe(names, default, tuple(dict.fromkeys(layouts)), halves.pop(), promotes)


def _call(function: Function, cos: Tensor, sin: Tensor, options: Any, *heads: Tensor) -> Any:
    return function(*heads, cos, sin, **options)


def _formula(cos: Tensor, sin: Tensor, axis: int, half: bool, *heads: Tensor) -> tuple[Tensor, ...]:
    cos, sin = (torch.cat([table.unsqueeze(axis)] * (1 + half), -1) for table in (cos, sin))
    width, results = cos.shape[-1], []
    for tensor in heads:
        low, high, rest = tensor.tensor_split([width // 2, width], -1)
        rotated = torch.cat([low, high], -1) * cos + torch.cat([-high, low], -1) * sin
        results.append(torch.cat([rotated, rest], -1))
    return tuple(results)


def members(stock: Any) -> dict[str, Any]:
    ours = {name: _replacement(function) for name, function in rotary_functions(stock).items()}
    return {"forward": redecorated(stock.forward, with_globals(innermost(stock), ours))}


def _replacement(function: Function) -> Any:
    recipe = recognise_function(function)

    def rotate(*args: Any, **kwargs: Any) -> Any:
        return run(function, recipe, *args, **kwargs)

    return rotate


def run(function: Function, recipe: Recipe, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 4 and not kwargs and recipe.names[2] == "cos":  # The usual call.
        (*heads, cos, sin), axis, given = args, recipe.axis, {}
    else:
        given = dict(zip(recipe.names, args, strict=False), **kwargs)
        count, axis = recipe.names.index("cos"), given.pop(_AXIS, recipe.axis)
        *heads, cos, sin = [given.pop(name, None) for name in recipe.names[: count + 2]]
    heads = heads[:1] if heads[-1] is None else heads
    if given or (cos.dim(), axis) not in recipe.layouts or not _fit(heads, cos, sin, axis):
        if not is_compiling():
            warn_once(
                "a model runs its own rotary embedding, since kernelzoo.rope takes only constant "
                "tables with a row for each position, and heads with four axes"
            )
        return function(*args, **kwargs)
    if cos.dim() == 2:
        cos, sin = cos[None], sin[None]
    if recipe.half_tables:
        cos, sin = torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)
    if axis == 2:
        heads = [tensor.transpose(1, 2) for tensor in heads]
    q, k = heads if len(heads) == 2 else (heads[0], heads[0].detach()[:, :0])
    q, k = (rope if recipe.promotes else rope_unpromoted)(q, k, cos, sin)
    if axis == 2:
        q, k = q.transpose(1, 2), k.transpose(1, 2)
    return (q, k) if len(heads) == 2 else q


def _fit(heads: list[Tensor], cos: Tensor, sin: Tensor, axis: int) -> bool:
    """The model's own code would also broadcast other shapes, and train the tables."""
    q, k, table, positions = heads[0].shape, heads[-1].shape, cos.shape, 1 if axis == 2 else 2
    return (
        len(q) == len(k) == 4
        and q[0] == k[0]
        and q[3] == k[3]
        and q[positions] == k[positions] == table[-2]
        and (len(table) == 2 or table[0] == 1 or table[0] == q[0])
        and not (cos.requires_grad or sin.requires_grad)
    )


def limit(attention: Module) -> None:
    """A call that does not fit gives a warning instead."""
