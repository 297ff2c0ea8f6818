"""Rival implementations, each loaded on demand and called with the arguments that ours takes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from kernelzoo_bench.case import Function, require

EPS = 1e-6
TUNING_TIMEOUT = 900
"""Seconds for a case with a peer that tunes its GEMMs."""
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


def liger_cross_entropy(in_place: bool) -> Function:
    loss = require(_LIGER, "liger_cross_entropy")
    return lambda logits, target: loss(logits, target, loss_dtype=torch.float32, in_place=in_place)


def liger_linear_cross_entropy(chunk_rows: int | None = None) -> Function:
    """By default its chunks are as small as x. `chunk_rows` spends memory on speed."""
    loss = require(_LIGER, "liger_fused_linear_cross_entropy")

    def run(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        classes, hidden = weight.shape
        budget = math.ceil(classes / hidden * chunk_rows / len(x)) if chunk_rows else 1
        result: Tensor = loss(x, weight, target, chunk_mem_const=budget)
        return result.float()

    return run


def trl_logprobs() -> Function:
    """TRL's head with its trainers' tile, and the outputs that `SFTTrainer` asks of it."""
    head = require("trl.kernels", "ChunkedLogProbFunction.apply")
    options = 1.0, 32768, None, 1.0, ("log_probs", "entropy", "is_top1")
    return lambda x, weight, target: head(x, weight, None, target, *options)[0]


def liger_rope() -> Function:
    """It works in place."""
    return require(_LIGER, "liger_rope")
