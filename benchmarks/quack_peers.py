"""Quack's kernels as peers, each in its fastest set-up, and called with the arguments of ours."""

import torch
from torch import Tensor

from kernelzoo_bench.case import Function, Outputs, Repacked, require

from .peers import EPS

_GATED = {"gelu_tanh": "geglu", "silu": "swiglu"}


def rms_norm() -> Function:
    norm = require("quack", "rmsnorm")
    return lambda x, weight: norm(x, weight, eps=EPS)


def add_rms_norm() -> Function:
    """It works out of place."""
    norm = require("quack", "rmsnorm")
    return lambda x, residual, weight: norm(x, weight, residual=residual, eps=EPS, prenorm=True)


def gated_mlp(activation: str, training: bool) -> Function:
    """It takes one weight, with the gate's and the up projection's rows interleaved."""
    mlp = require("quack.mlp", "mlp_func")

    def run(x: Tensor, both: Tensor, down: Tensor) -> Tensor:
        with torch.set_grad_enabled(training):  # Otherwise it stores both projections.
            result: Tensor = mlp(x, both, down, _GATED[activation])
        return result

    def pack(x: Tensor, gate: Tensor, up: Tensor, *others: Tensor) -> Outputs:
        both = torch.stack((gate.detach(), up.detach()), 1).flatten(0, 1)
        return x, both.requires_grad_(training), *others

    def unpack(y: Tensor, grad_x: Tensor, grad_both: Tensor, grad_down: Tensor) -> Outputs:
        return y, grad_x, grad_both[0::2], grad_both[1::2], grad_down

    return Repacked(run, pack, unpack) if training else Repacked(run, pack)


def cross_entropy(in_place: bool) -> Function:
    loss = require("quack", "cross_entropy")
    return lambda logits, target: loss(logits, target, inplace_backward=in_place)


def linear_cross_entropy(chunk_rows: int) -> Function:
    loss = require("quack.linear_cross_entropy", "chunked_linear_cross_entropy")

    def run(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        # It fails on chunks of as many rows as x has columns.
        rows = chunk_rows // 2 if chunk_rows == x.shape[-1] else chunk_rows
        result: Tensor = loss(x, weight, target, chunk_size=rows)
        return result

    return run
