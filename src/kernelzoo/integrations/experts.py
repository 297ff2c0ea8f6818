"""`fused_moe` as the `forward` of transformers' experts modules."""

import importlib
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..moe.ops import fused_moe
from ..runtime import checks
from ..runtime.op_routes import records_gradient
from ..runtime.sharding import is_dtensor
from .forwards import positional, stock_class
from .mlps import activation_of, gate_and_up
from .probing import Mismatch, recipe_of, replica
from .wrappers import bound_forward_cell

NAME = "kernelzoo"
# What `fused_moe` computes, in the terms of transformers' `use_experts_implementation`.
_TRAITS = {
    "has_gate": True,
    "is_concatenated": True,
    "has_bias": False,
    "has_post_expert_norm": False,
}
_WEIGHTS = ("gate_up_proj", "down_proj")


def register_experts() -> str:
    """Let transformers take `experts_implementation="kernelzoo"`, and return that name."""
    interface = importlib.import_module("transformers.integrations.moe").ExpertsInterface
    interface.register(NAME, _registered_forward)
    return NAME


def _registered_forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    activation = recipe_of(self, _recognise_registered)
    return _fused(self, activation, hidden_states, top_k_index, top_k_weights)


def _recognise_registered(experts: Any) -> str:
    try:
        return _activation(experts)
    except Mismatch as reason:
        raise Mismatch(f"{reason}, or another experts_implementation than {NAME!r}") from reason


def is_candidate(module: Module) -> bool:
    return hasattr(module, "_apply_gate") or (
        type(module).__name__.endswith("Experts") and bool(module._parameters)
    )


def recognise(experts: Any) -> str:
    """Return the activation."""
    if "experts_interface" not in stock_class(experts).forward.__code__.co_freevars:
        raise Mismatch("its forward does not go through transformers' interface for experts")
    if getattr(experts, "_is_expert_parallel", False) or bound_forward_cell(experts):
        raise Mismatch("it is split over ranks")
    return _activation(experts)


def _activation(experts: Any) -> str:
    for trait, wanted in _TRAITS.items():
        if getattr(experts, trait, wanted) != wanted:
            raise Mismatch(f"its {trait} is {not wanted}; expected {wanted}")
    weights = {name: weight.dtype for name, weight in experts.named_parameters()}
    if weights.keys() != set(_WEIGHTS) or not set(weights.values()) <= set(checks.FLOATS):
        found = ", ".join(f"{name} in {dtype}" for name, dtype in weights.items())
        raise Mismatch(f"it has {found}; expected {' and '.join(_WEIGHTS)}, not quantised")

    def theirs(training: bool, gate: Tensor, up: Tensor) -> Any:
        return replica(experts, training, {})._apply_gate(torch.cat([gate, up], -1))

    functions = [partial(theirs, training) for training in (True, False)]
    return activation_of(functions, lambda act, gate, up: act(gate) * up, gate_and_up(16))


def members(stock: Any) -> dict[str, Any]:
    return {"forward": positional(stock, _run)}


def _run(experts: Any, activation: str, x: Tensor, index: Tensor, weights: Tensor) -> Any:
    w1, w2 = experts.gate_up_proj, experts.down_proj
    if records_gradient(x, weights, w1, w2) or is_dtensor(w1):
        return stock_class(experts).forward(experts, x, index, weights)
    return _fused(experts, activation, x, index, weights)


def _fused(experts: Any, activation: str, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    w1, w2 = experts.gate_up_proj, experts.down_proj
    if experts.is_transposed:
        w1, w2 = w1.mT, w2.mT
    # Under autocast the weights stay as they are, since casting all experts costs more than a call.
    return fused_moe(x.to(w1.dtype), w1, w2, weights, index, activation=activation).to(x.dtype)


def limit(experts: Module) -> str:
    return "it runs its own forward when gradients are recorded, since fused_moe has no backward"
