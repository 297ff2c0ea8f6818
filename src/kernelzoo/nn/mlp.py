"""The gated MLP modules."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from ..mlp.activation_ops import gated_activation
from ..mlp.ops import gated_mlp
from ..runtime import checks
from ..runtime.dispatch import is_plain_linear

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


def run_mlp(mlp: Any, x: Tensor, activation: str) -> Tensor:
    """Run a module that has `gate_proj`, `up_proj` and `down_proj`, fused if nothing is lost."""
    gate, up, down = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    if is_plain_linear(gate) and is_plain_linear(up) and is_plain_linear(down):
        return gated_mlp(x, gate.weight, up.weight, down.weight, activation=activation)
    gate_values, up_values = gate(x), up(x)
    if gate_values.dtype != up_values.dtype:  # One of them has an adapter in a wider dtype.
        dtype = torch.promote_types(gate_values.dtype, up_values.dtype)
        gate_values, up_values = gate_values.to(dtype), up_values.to(dtype)
    result: Tensor = down(gated_activation(gate_values, up_values, activation))
    return result


class _GatedMLP(torch.nn.Module):
    _default_act: ClassVar[str]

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
        hidden_act = next((name for name in named if name is not None), self._default_act)
        checks.choice("config.hidden_act", hidden_act, tuple(_HIDDEN_ACTS))
        self.activation = _HIDDEN_ACTS[hidden_act]
        options = (bool(getattr(config, "mlp_bias", False)), device, dtype)
        self.gate_proj = torch.nn.Linear(self.hidden_size, self.intermediate_size, *options)
        self.up_proj = torch.nn.Linear(self.hidden_size, self.intermediate_size, *options)
        self.down_proj = torch.nn.Linear(self.intermediate_size, self.hidden_size, *options)

    def forward(self, x: Tensor) -> Tensor:
        return run_mlp(self, x, self.activation)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


class GEGLUMLP(_GatedMLP):
    """transformers' gated MLP, built from a config. Without a `hidden_act` it uses tanh GELU."""

    _default_act = "gelu_pytorch_tanh"


class SwiGLUMLP(_GatedMLP):
    """transformers' gated MLP, built from a config. Without a `hidden_act` it uses SiLU."""

    _default_act = "silu"


def _size(config: Any, name: str) -> int:
    if not hasattr(config, name):
        raise TypeError(
            f"config is a {type(config).__name__} without {name}; expected an object with the "
            "attributes hidden_size and intermediate_size"
        )
    size: int = getattr(config, name)
    checks.size(f"config.{name}", size)
    return size
