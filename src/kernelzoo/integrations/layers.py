"""The `layers` of a build for Hugging Face `kernels`.

`GEGLUMLP` and `SwiGLUMLP` are built from a config. The other classes are for `kernelize`, which
lends their `forward` to a model's own module, and allows them no constructor and no other member.
"""

from typing import Any

import torch
from torch import Tensor

from ..nn.mlp import GEGLUMLP, SwiGLUMLP, run_mlp
from ..norm.ops import rms_norm

__all__ = [
    "GEGLUMLP",
    "GatedMLP",
    "GemmaRMSNorm",
    "LigerGEGLUMLP",
    "LigerRMSNorm",
    "LigerSwiGLUMLP",
    "RMSNorm",
    "SwiGLUMLP",
]

# By class name, since a build may not depend on transformers.
_ACT_FNS = {
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
    "GELUActivation": "gelu",
    "SiLUActivation": "silu",
    "SiLU": "silu",
}


def _activation(mlp: Any) -> str:
    act_fn = getattr(mlp, "act_fn", None)
    if type(act_fn) is torch.nn.GELU:
        return "gelu_tanh" if act_fn.approximate == "tanh" else "gelu"
    if type(act_fn).__name__ not in _ACT_FNS:
        raise ValueError(
            f"{type(mlp).__name__}.act_fn is {act_fn!r}; expected a GELU or SiLU module from "
            "torch.nn or transformers"
        )
    return _ACT_FNS[type(act_fn).__name__]


def _eps(norm: Any) -> float:
    eps: float = norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
    return eps


class GatedMLP(torch.nn.Module):
    """For a module with `gate_proj`, `up_proj`, `down_proj` and `act_fn`, such as Llama's."""

    can_torch_compile = True
    has_backward = True

    def forward(self, x: Tensor) -> Tensor:
        return run_mlp(self, x, _activation(self))


class RMSNorm(torch.nn.Module):
    """For a norm like Llama's, with `weight` and `variance_epsilon` or `eps`."""

    can_torch_compile = True
    has_backward = True
    weight: Tensor

    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, self.weight, _eps(self))


class GemmaRMSNorm(RMSNorm):
    """For a norm that scales by 1 + `weight`."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, self.weight, _eps(self), weight_offset=1.0)


# As kernels-community/liger-kernels names them.
LigerGEGLUMLP = GEGLUMLP
LigerSwiGLUMLP = SwiGLUMLP
LigerRMSNorm = RMSNorm
