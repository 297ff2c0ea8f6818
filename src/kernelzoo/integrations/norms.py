"""Recognise an RMSNorm by what it computes, and run it on our kernels."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import silu

from ..mlp.activation_ops import swiglu
from ..norm.dtypes import output_dtypes
from ..norm.ops import rms_norm
from .forwards import positional, stock_class
from .probing import Mismatch, agree, attempt, observe, parameter_names, pattern, replica

ROUND_ONCE = torch.finfo(torch.float32).tiny
"""An offset that changes no weight, but selects Gemma's rounding and result dtype."""

_HALF, _FLOAT = torch.bfloat16, torch.float32
_DEFAULT_WIDTH = 16


class Recipe(NamedTuple):
    weight: str | None
    eps: str
    """Like `weight`, the name of an attribute."""
    offset: float
    gate: str | None = None
    """Whether silu(a second argument) multiplies the values "before" the norm or "after" it."""
    cast: str | None = None
    """The result's dtype, if it is not that of `rms_norm`: the "weight"'s, or a "promoted" one."""


def is_candidate(module: Module) -> bool:
    has_eps = bool(_eps_names(module)) and len(module._parameters) < 2
    return ("Norm" in type(module).__name__ or has_eps) and not module._modules


def recognise(norm: Any) -> Recipe:
    weights = [name for name, weight in norm._parameters.items() if weight is not None]
    if len(weights) > 1 or any(getattr(norm, name).dim() != 1 for name in weights):
        raise Mismatch(f"it learns {' and '.join(weights)}, and an RMSNorm only one vector")
    weight, forward = next(iter(weights), None), stock_class(norm).forward
    # A weight that another library has partitioned may be empty.
    width = (len(getattr(norm, weight)) if weight else 0) or _DEFAULT_WIDTH
    if len(parameter_names(forward)) > 3:
        raise Mismatch("its forward takes more than the hidden states and a gate")
    gated = len(parameter_names(forward)) == 3

    def theirs(training: bool, x: Tensor, scale: Tensor, gate: Tensor) -> Any:
        stand_in = replica(norm, training, {weight: scale} if weight else {})
        return forward(stand_in, x, gate) if gated else forward(stand_in, x)

    for eps in _eps_names(norm):
        probes = [_inputs(width, getattr(norm, eps), leading) for leading in ((2, 3), (1, 3, 2))]
        seen = [observe(partial(theirs, not i), *inputs) for i, inputs in enumerate(probes)]
        for offset, gate in product((0.0, 1.0), ("after", "before") if gated else (None,)):
            recipe = Recipe(weight, eps, offset, gate)
            ours = partial(_formula, recipe, getattr(norm, eps))
            if all(agree(s, observe(ours, *i)) for s, i in zip(seen, probes, strict=True)):
                return _with_its_dtypes(recipe, partial(theirs, True), probes[0])
    raise Mismatch("it does not compute x * rsqrt(mean(x²) + eps) times weight or 1 + weight")


def _eps_names(module: Module) -> list[str]:
    return [name for name, value in vars(module).items() if "eps" in name and type(value) is float]


def _inputs(width: int, eps: float, leading: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """Rows are small enough to show eps, and large enough to reach a clamp. No mean is zero."""
    sizes = torch.tensor([1, max(eps, 1e-20) ** 0.5, 1e5, 3, 0.1, 100], dtype=_FLOAT)
    x = (pattern(6, width) + 0.25) * sizes[:, None]
    gate = pattern(6, width, seed=1) * 3
    gate[3] = gate[3].abs() * 1e3
    return x.view(*leading, width), pattern(width, seed=2) * 3, gate.view(*leading, width)


def _formula(recipe: Recipe, eps: float, x: Tensor, scale: Tensor, gate: Tensor) -> Tensor:
    if recipe.gate == "before":
        x = x * silu(gate)
    normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    if recipe.weight:
        normed = normed * (scale + recipe.offset)
    return normed * silu(gate) if recipe.gate == "after" else normed


def _with_its_dtypes(
    recipe: Recipe, theirs: Callable[..., Tensor], inputs: tuple[Tensor, Tensor, Tensor]
) -> Recipe:
    """Under autocast, and with fp32 norms in a bf16 model, x and the weight differ in dtype."""
    offsets = [recipe.offset] if recipe.offset else [0.0, ROUND_ONCE]
    fitting = [
        recipe._replace(offset=offset, cast=cast)
        for cast, offset in product((None, "weight", "promoted"), offsets)
    ]
    for of_x, of_weight in ((_HALF, _FLOAT), (_FLOAT, _HALF), (_HALF, _HALF)):
        x, gate = inputs[0].to(of_x), inputs[2].to(of_x)
        scale = inputs[1].to(of_weight if recipe.weight else of_x)
        with suppress(Mismatch):  # If its own forward refuses these, no caller depends on them.
            dtype = attempt(theirs, x, scale, gate).dtype
            fitting = [each for each in fitting if _result_dtype(each, x, scale) == dtype]
    if not fitting:
        raise Mismatch("its result's dtype follows a rule of its own")
    return fitting[0]


def _result_dtype(recipe: Recipe, x: Tensor, weight: Tensor) -> torch.dtype:
    if recipe.cast is None:
        return output_dtypes(x, None, weight, recipe.offset)[0]
    return weight.dtype if recipe.cast == "weight" else torch.promote_types(x.dtype, weight.dtype)


def members(stock: Any) -> dict[str, Any]:
    return {"forward": positional(stock, run)}


def run(norm: Any, recipe: Recipe, x: Tensor, gate: Tensor | None = None) -> Any:
    if recipe.gate is None:
        return _normed(norm, recipe, x)
    if gate is None or gate.shape != x.shape:
        return stock_class(norm).forward(norm, x, gate)
    if recipe.gate == "before":
        return _normed(norm, recipe, _gated(gate, x))
    return _gated(gate, _normed(norm, recipe, x))


def _gated(gate: Tensor, x: Tensor) -> Tensor:
    dtype = torch.promote_types(gate.dtype, x.dtype)
    return swiglu(gate.to(dtype), x.to(dtype)).to(x.dtype)


def _normed(norm: Any, recipe: Recipe, x: Tensor) -> Tensor:
    weight = getattr(norm, recipe.weight) if recipe.weight else x.new_ones(x.shape[-1])
    eps = getattr(norm, recipe.eps)
    heads = x.dim() == 4 and x.stride(1) < x.stride(2)  # They lie token by token in memory.
    y = rms_norm(x.transpose(1, 2) if heads else x, weight, eps, weight_offset=recipe.offset)
    y = y.transpose(1, 2) if heads else y
    return y.to(_result_dtype(recipe, x, weight)) if recipe.cast else y


def settings(norm: Any) -> tuple[Tensor, float, float]:
    """Return the weight, eps and offset of a replaced norm that has a weight."""
    recipe = norm._kernelzoo_recipe
    weight = norm._parameters.get(recipe.weight)  # `Module`'s own lookup is slow.
    if weight is None or recipe.weight in norm.__dict__:
        weight = getattr(norm, recipe.weight)
    return weight, getattr(norm, recipe.eps), recipe.offset


def limit(norm: Module) -> None:
    """A norm always runs on our kernels."""
