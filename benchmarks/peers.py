"""Rival implementations, each loaded on demand and called with the arguments that ours takes."""

from collections.abc import Callable

import torch

from kernelzoo_bench.case import Function, require

EPS = 1e-6
_LIGER = "liger_kernel.transformers.functional"


def compiled(reference: Function) -> Callable[[], Function]:
    def load() -> Function:
        # Each shape gets its own static kernel, and dynamo stops after a few shapes unless reset.
        torch.compiler.reset()
        return torch.compile(reference, fullgraph=True, dynamic=False)

    return load


def torch_rms_norm() -> Function:
    return lambda x, weight: torch.nn.functional.rms_norm(x, weight.shape, weight, EPS)


def liger_rms_norm() -> Function:
    norm = require(_LIGER, "liger_rms_norm")
    return lambda x, weight: norm(x, weight, EPS)


def liger_add_rms_norm() -> Function:
    norm = require(_LIGER, "liger_fused_add_rms_norm")
    return lambda x, residual, weight: norm(x, residual, weight, EPS)


def flashinfer_rms_norm() -> Function:
    return require("flashinfer.norm", "rmsnorm")


def flashinfer_fused_add_rmsnorm() -> Function:
    return require("flashinfer.norm", "fused_add_rmsnorm")


def liger_activation(op: str) -> Function:
    return require(_LIGER, f"liger_{op}")


def liger_gated_mlp(activation: str) -> Function:
    """What `LigerGEGLUMLP` and `LigerSwiGLUMLP` run, on weights that are arguments."""
    activate = liger_activation({"gelu_tanh": "geglu", "silu": "swiglu"}[activation])
    linear = torch.nn.functional.linear
    return lambda x, gate, up, down: linear(activate(linear(x, gate), linear(x, up)), down)
