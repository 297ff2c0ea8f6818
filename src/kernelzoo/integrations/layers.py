"""The `layers` of a build for Hugging Face `kernels`.

`GEGLUMLP` and `SwiGLUMLP` are built from a config. The other classes are for `kernelize`, which
lends their `forward` to a model's own module, and allows them no constructor and no other member.
"""

import torch
from torch import Tensor

from ..nn.mlp import GEGLUMLP, SwiGLUMLP, run_mlp
from ..norm.ops import rms_norm
from .conventions import activation_of, eps_of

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


class GatedMLP(torch.nn.Module):
    """For a module with `gate_proj`, `up_proj`, `down_proj` and `act_fn`, such as Llama's."""

    can_torch_compile = True
    has_backward = True

    def forward(self, x: Tensor) -> Tensor:
        return run_mlp(self, x, activation_of(self))


class RMSNorm(torch.nn.Module):
    """For a norm like Llama's, with `weight` and `variance_epsilon` or `eps`."""

    can_torch_compile = True
    has_backward = True
    weight: Tensor

    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, self.weight, eps_of(self))


class GemmaRMSNorm(RMSNorm):
    """For a norm that scales by 1 + `weight`."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, self.weight, eps_of(self), weight_offset=1.0)


# As kernels-community/liger-kernels names them.
LigerGEGLUMLP = GEGLUMLP
LigerSwiGLUMLP = SwiGLUMLP
LigerRMSNorm = RMSNorm
