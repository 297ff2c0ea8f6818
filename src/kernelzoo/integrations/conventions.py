"""How transformers' modules say what they compute."""

from typing import Any

import torch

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


def activation_of(mlp: Any) -> str:
    act_fn = getattr(mlp, "act_fn", None)
    if type(act_fn) is torch.nn.GELU:
        return "gelu_tanh" if act_fn.approximate == "tanh" else "gelu"
    if type(act_fn).__name__ not in _ACT_FNS:
        raise ValueError(
            f"{type(mlp).__name__}.act_fn is {act_fn!r}; expected a GELU or SiLU module from "
            "torch.nn or transformers"
        )
    return _ACT_FNS[type(act_fn).__name__]


def eps_of(norm: Any) -> float:
    eps: float = norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
    return eps
