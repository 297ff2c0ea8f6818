"""The gated MLP modules."""

import importlib
from typing import Any

import torch
from torch import Tensor

from ..integrations import mlps
from ..integrations.probing import Mismatch, attempt, isolated, parameter_names
from ..runtime import checks

_HIDDEN_ACTS = {
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_tanh": "gelu_tanh",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "silu": "silu",
    "swish": "silu",
}


class _GatedMLP(torch.nn.Module):
    def __init__(
        self,
        config: Any,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self.hidden_size = _size(config, "hidden_size")
        self.intermediate_size = _size(config, "intermediate_size")
        # Gemma 2 and later call it `hidden_activation`.
        named = (getattr(config, key, None) for key in ("hidden_act", "hidden_activation"))
        default = "silu" if isinstance(self, SwiGLUMLP) else "gelu_pytorch_tanh"
        hidden_act = next((name for name in named if name is not None), default)
        checks.choice("config.hidden_act", hidden_act, tuple(_HIDDEN_ACTS))
        self.activation = _HIDDEN_ACTS[hidden_act]
        isolated(_check_models_own_mlp, config, self.activation)
        options = (bool(getattr(config, "mlp_bias", False)), device, dtype)
        self.gate_proj = torch.nn.Linear(self.hidden_size, self.intermediate_size, *options)
        self.up_proj = torch.nn.Linear(self.hidden_size, self.intermediate_size, *options)
        self.down_proj = torch.nn.Linear(self.intermediate_size, self.hidden_size, *options)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = mlps.run(self, mlps.Recipe(self.activation), x)
        return result

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


class GEGLUMLP(_GatedMLP):
    """transformers' gated MLP, built from a config. Without a `hidden_act` it uses tanh GELU."""


class SwiGLUMLP(_GatedMLP):
    """transformers' gated MLP, built from a config. Without a `hidden_act` it uses SiLU."""


def _size(config: Any, name: str) -> int:
    if not hasattr(config, name):
        raise TypeError(
            f"config is a {type(config).__name__} without {name}; expected an object with the "
            "attributes hidden_size and intermediate_size"
        )
    size: int = getattr(config, name)
    checks.size(f"config.{name}", size)
    return size


def _check_models_own_mlp(config: Any, activation: str) -> None:
    """A transformers config can have settings, such as a clamp, that only its model's MLP knows."""
    package, found, name = type(config).__module__.rpartition(".configuration_")
    if not (found and package.startswith("transformers.models.")):
        return
    reasons = []
    for kind in vars(importlib.import_module(f"{package}.modeling_{name}")).values():
        if not (isinstance(kind, type) and kind.__name__.endswith("MLP")):
            continue
        try:
            with torch.device("meta"):
                layer = {"layer_idx": 0} if "layer_idx" in parameter_names(kind) else {}
                own = attempt(kind, config, **layer)
        except Mismatch:  # It is for another of the model's configs.
            continue
        if hasattr(own, "gate_proj") or hasattr(own, "gate_up_proj"):
            try:
                if (theirs := mlps.recognise(own).activation) == activation:
                    return
                reasons.append(f"{kind.__name__}, it uses {theirs}")
            except Mismatch as reason:
                reasons.append(f"{kind.__name__}, {reason}")
    if reasons:
        raise ValueError(
            f"config is a {type(config).__name__}, and as for that model's {reasons[0]}; expected "
            "the config of a model with a plain gated MLP"
        )
