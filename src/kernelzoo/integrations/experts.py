"""`fused_moe` as the `forward` of transformers' experts modules."""

import importlib
import math
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..fp8.arguments import FP8, SCALE_DTYPES
from ..mlp.activations import SWIGLUOAI_ALPHA
from ..moe.arguments import SWIGLUOAI_LIMIT
from ..moe.formats import GROUP
from ..moe.ops import fused_moe
from ..runtime import checks
from ..runtime.op_routes import records_gradient
from ..runtime.sharding import is_dtensor
from ..runtime.sizes import ceil_div
from . import fp8_linears
from .forwards import positional, stock_class
from .mlps import FORMULAS, gate_and_up
from .probing import Mismatch, first_match, recipe_of, replica
from .wrappers import bound_forward_cell

NAME = "kernelzoo"
# What `fused_moe` computes, in the terms of transformers' `use_experts_implementation`.
_TRAITS = {
    "has_gate": True,
    "has_post_expert_norm": False,
}
_WEIGHTS = ("gate_up_proj", "down_proj")
_BIASES = ("gate_up_proj_bias", "down_proj_bias")
_SCALES = ("gate_up_proj_scale_inv", "down_proj_scale_inv")


class Recipe(NamedTuple):
    """Keywords of `fused_moe`."""

    activation: str
    limit: float | None
    interleaved: bool


def register_experts() -> str:
    """Let transformers take `experts_implementation="kernelzoo"`, and return that name."""
    for module, interface in (
        ("moe", "ExpertsInterface"),
        ("finegrained_fp8", "FP8ExpertsInterface"),
    ):
        found = importlib.import_module(f"transformers.integrations.{module}")
        getattr(found, interface).register(NAME, _registered_forward)
    return NAME


def _registered_forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    recipe = recipe_of(self, _recognise_registered)
    return _fused(self, recipe, hidden_states, top_k_index, top_k_weights)


def _recognise_registered(experts: Any) -> Recipe:
    try:
        return _recipe(experts)
    except Mismatch as reason:
        raise Mismatch(f"{reason}, or another experts_implementation than {NAME!r}") from reason


def is_candidate(module: Module) -> bool:
    return hasattr(module, "_apply_gate") or (
        type(module).__name__.endswith("Experts") and bool(module._parameters)
    )


def recognise(experts: Any) -> Recipe:
    if "experts_interface" not in stock_class(experts).forward.__code__.co_freevars:
        raise Mismatch("its forward does not go through transformers' interface for experts")
    if getattr(experts, "_is_expert_parallel", False) or bound_forward_cell(experts):
        raise Mismatch("it is split over ranks")
    return _recipe(experts)


def _recipe(experts: Any) -> Recipe:
    for trait, wanted in _TRAITS.items():
        if getattr(experts, trait, wanted) != wanted:
            raise Mismatch(f"its {trait} is {not wanted}; expected {wanted}")
    _check_weights(experts)
    inputs = gate_and_up(16)
    formulas = {
        (activation, limit): partial(_gating, activation, limit)
        for limit, activation in product(_limits(experts), (*FORMULAS, "swigluoai"))
    }
    for interleaved in (False, True):
        theirs = [partial(_their_gating, experts, mode, interleaved) for mode in (True, False)]
        if gating := first_match(theirs, formulas, inputs):
            return Recipe(*gating, interleaved)
    raise Mismatch("it computes something other than SwiGLU or GEGLU, or gpt-oss's SwiGLU")


def _check_weights(experts: Any) -> None:
    in_fp8 = hasattr(experts, _SCALES[0])
    if in_fp8 and fp8_linears.fine_grained(experts) != "block":
        raise Mismatch(f"it has a scale for each weight; expected blocks of {GROUP} by {GROUP}")
    dtypes: dict[str, tuple[torch.dtype, ...]] = dict.fromkeys(_WEIGHTS, checks.FLOATS)
    dtypes |= dict.fromkeys(_BIASES * experts.has_bias, checks.FLOATS)
    if in_fp8:
        dtypes |= dict.fromkeys(_WEIGHTS, (FP8,)) | dict.fromkeys(_SCALES, SCALE_DTYPES)
    weights = {name: weight.dtype for name, weight in experts.named_parameters()}
    if weights.keys() != dtypes.keys() or any(weights[name] not in dtypes[name] for name in dtypes):
        found = ", ".join(f"{name} in {dtype}" for name, dtype in weights.items())
        kind = "with FP8 weights" if in_fp8 else "not quantised"
        raise Mismatch(f"it has {found}; expected {' and '.join(dtypes)}, {kind}")
    for weight, scale in zip(_WEIGHTS, _SCALES * in_fp8, strict=False):
        count, *sizes = getattr(experts, weight).shape
        blocks = [count, *[ceil_div(size, GROUP) for size in sizes]]
        if list(getattr(experts, scale).shape) != blocks:
            raise Mismatch(
                f"its {scale} is {list(getattr(experts, scale).shape)}; expected {blocks}"
            )


def _limits(experts: Module) -> list[float | None]:
    """The values at which it might clamp."""
    settings = [pair for module in experts.modules() for pair in vars(module).items()]
    named = [value for name, value in settings if "limit" in name]
    return [None, *[float(v) for v in named if isinstance(v, int | float) and 0 <= v < math.inf]]


def _their_gating(experts: Any, training: bool, interleaved: bool, *both: Tensor) -> Any:
    projected = torch.stack(both, -1).flatten(-2) if interleaved else torch.cat(both, -1)
    return replica(experts, training, {})._apply_gate(projected)


def _gating(activation: str, limit: float | None, gate: Tensor, up: Tensor) -> Tensor:
    if activation == "swigluoai" and limit is None:
        limit = SWIGLUOAI_LIMIT
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "swigluoai":
        alpha: float = SWIGLUOAI_ALPHA.value
        return gate * (gate * alpha).sigmoid() * (up + 1)
    return FORMULAS[activation](gate) * up


def members(stock: Any) -> dict[str, Any]:
    return {"forward": positional(stock, _run)}


def _run(experts: Any, recipe: Recipe, x: Tensor, index: Tensor, weights: Tensor) -> Any:
    if is_dtensor(experts.gate_up_proj) or (_has_scales(experts) and fp8_linears.trains(experts)):
        return stock_class(experts).forward(experts, x, index, weights)
    return _fused(experts, recipe, x, index, weights)


def _has_scales(experts: Any) -> bool:
    return _SCALES[0] in experts._parameters


def _fused(experts: Any, recipe: Recipe, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    w1, w2 = experts.gate_up_proj, experts.down_proj
    if _has_scales(experts):
        return fused_moe(
            x,
            w1,
            w2,
            weights,
            index,
            activation=recipe.activation,
            w1_scale=experts.gate_up_proj_scale_inv,
            w2_scale=experts.down_proj_scale_inv,
            block_shape=(GROUP, GROUP),
            limit=recipe.limit,
            interleaved=recipe.interleaved,
        )
    dtype, device = w1.dtype, x.device.type
    # On the few tokens of inference, casting all experts for autocast costs more than the call.
    if dtype == torch.float32 and records_gradient(x, weights, w1, w2) and not x.is_meta:
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else dtype
        w1, w2 = w1.to(dtype), w2.to(dtype)
    if experts.is_transposed:
        w1, w2 = w1.mT, w2.mT
    biases = [getattr(experts, name).to(dtype) if experts.has_bias else None for name in _BIASES]
    out = fused_moe(
        x.to(dtype),
        w1,
        w2,
        weights,
        index,
        activation=recipe.activation,
        w1_bias=biases[0],
        w2_bias=biases[1],
        limit=recipe.limit,
        interleaved=recipe.interleaved,
    )
    return out.to(x.dtype)


def limit(experts: Module) -> str | None:
    return fp8_linears.IN_TRAINING if _has_scales(experts) and experts.training else None
