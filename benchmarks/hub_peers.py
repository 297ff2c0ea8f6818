"""Layers of a Hugging Face `kernels` module, called with the arguments that ours takes.

They go by the names that kernels-community/liger-kernels uses.
"""

from types import MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kernelzoo_bench.case import Function, require

from .peers import EPS

_MLPS = {
    "gelu_tanh": ("LigerGEGLUMLP", "gelu_pytorch_tanh"),
    "silu": ("LigerSwiGLUMLP", "silu"),
}


def rms_norm(kernel: ModuleType) -> Function:
    layer = require(kernel.__name__, "layers.LigerRMSNorm")
    norm = _kernelized(layer, variance_epsilon=EPS)

    def call(x: Tensor, weight: Tensor) -> Any:
        vars(norm)["weight"] = weight
        return norm(x)

    return call


def gated_mlp(activation: str, hidden: int, intermediate: int, kernel: ModuleType) -> Function:
    name, hidden_act = _MLPS[activation]
    layer: Any = require(kernel.__name__, f"layers.{name}")
    config = SimpleNamespace(
        hidden_size=hidden, intermediate_size=intermediate, hidden_act=hidden_act
    )
    with torch.device("meta"):
        if layer.__init__ is torch.nn.Module.__init__:
            mlp = _kernelized(
                layer,
                config=config,
                gate_proj=torch.nn.Linear(hidden, intermediate, bias=False),
                up_proj=torch.nn.Linear(hidden, intermediate, bias=False),
                down_proj=torch.nn.Linear(intermediate, hidden, bias=False),
                **vars(config),
            )
        else:
            mlp = layer(config)

    def call(x: Tensor, *weights: Tensor) -> Any:
        # `torch.func.functional_call` does the same, at a cost that would count against the peer.
        for linear, weight in zip(
            (mlp.gate_proj, mlp.up_proj, mlp.down_proj), weights, strict=True
        ):
            vars(linear)["weight"] = weight
        return mlp(x)

    return call


def _kernelized(layer: Any, **attributes: object) -> Any:
    """Return a module with these attributes and the layer's `forward`, as `kernelize` makes one."""
    module = torch.nn.Module()
    for name, value in (attributes | {"forward": MethodType(layer.forward, module)}).items():
        setattr(module, name, value)
    return module
