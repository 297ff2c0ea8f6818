"""`fused_moe` as the `forward` of transformers' experts modules."""

import importlib
from typing import Any

from torch import Tensor

from ..moe.ops import fused_moe
from .conventions import activation_of

NAME = "kernelzoo"
# What `fused_moe` computes, in the terms of transformers' `use_experts_implementation`.
_TRAITS = {
    "has_gate": True,
    "is_concatenated": True,
    "has_bias": False,
    "has_post_expert_norm": False,
}


def register_experts() -> str:
    """Let transformers take `experts_implementation="kernelzoo"`, and return that name."""
    interface = importlib.import_module("transformers.integrations.moe").ExpertsInterface
    interface.register(NAME, _checked_forward)
    return NAME


def skip_reason(module: Any) -> str | None:
    kind = type(module).__name__
    for trait, wanted in _TRAITS.items():
        if getattr(module, trait, wanted) != wanted:
            return f"{kind}.{trait} is {not wanted}; expected {wanted}"
    if type(module)._apply_gate.__name__ != "_default_apply_gate":
        return f"{kind} has a gate of its own; expected act_fn(gate) * up"
    try:
        activation_of(module)
    except ValueError as error:
        return str(error)
    return None


def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    w1, w2 = self.gate_up_proj, self.down_proj
    if self.is_transposed:
        w1, w2 = w1.mT, w2.mT
    # Under autocast the weights stay as they are, since casting all experts costs more than a call.
    x = hidden_states.to(w1.dtype) if w1.dtype.itemsize > 1 else hidden_states
    out = fused_moe(x, w1, w2, top_k_weights, top_k_index, activation=activation_of(self))
    return out.to(hidden_states.dtype)


def _checked_forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if reason := skip_reason(self):
        raise ValueError(f"{reason}, or another experts_implementation than {NAME!r}")
    return forward(self, hidden_states, top_k_index, top_k_weights)
