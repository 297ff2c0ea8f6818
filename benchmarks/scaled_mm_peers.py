"""The FP8 linear layers on DeepGEMM and on `torch._scaled_mm`.

Each MLP keeps its gate and up weights as one matrix, as a serving engine does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from kernelzoo_bench.case import Function, Repacked, require

from .peers import compiled
from .references.fp8 import LARGEST, quantized
from .references.scaled_mm import BLOCK

Quantized = tuple[Tensor, Tensor]


def deepgemm(op: str) -> Function:
    """With our quantiser and activation, as kernels of their own."""
    quantize = partial(require("kernelzoo", "quantize_fp8"), granularity=(1, BLOCK))
    swiglu = require("kernelzoo", "swiglu")
    return _on_deepgemm(op, quantize, lambda both: quantize(swiglu(*both.chunk(2, 1))))


def deepgemm_compiled(op: str) -> Function:
    """With a compiled quantiser, which takes in the activation and writes DeepGEMM's layout."""
    torch.compiler.reset()
    static = partial(torch.compile, fullgraph=True, dynamic=False)
    return _on_deepgemm(op, static(_in_groups), static(lambda both: _in_groups(_swiglu(both))))


def row_wise(op: str) -> Function:
    """Compiled whole, with fast accumulation, which is less exact than ours."""

    def linear(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        values, x_scale = _by_last_axis(x)
        return torch._scaled_mm(
            values, weight.T, x_scale, scale.T, out_dtype=x.dtype, use_fast_accum=True
        )

    def mlp(x: Tensor, *weights: Tensor) -> Tensor:
        return linear(_swiglu(linear(x, *weights[:2])), *weights[2:])

    return compiled(linear)() if op == "fp8_linear" else Repacked(compiled(mlp)(), _joined)


def _on_deepgemm(
    op: str, quantize: Callable[[Tensor], Quantized], activate: Callable[[Tensor], Quantized]
) -> Function:
    multiply = require("deep_gemm", "fp8_gemm_nt")

    def gemm(x: Quantized, weight: Tensor, scale: Tensor) -> Tensor:
        out = weight.new_empty((len(x[0]), len(weight)), dtype=torch.bfloat16)
        multiply(x, (weight, scale), out)
        return out

    def mlp(x: Tensor, *weights: Tensor) -> Tensor:
        return gemm(activate(gemm(quantize(x), *weights[:2])), *weights[2:])

    if op == "fp8_linear":
        return lambda x, weight, scale: gemm(quantize(x), weight, scale)
    return Repacked(mlp, _joined)


def _joined(x: Tensor, *weights: Tensor) -> list[Any]:
    gate, gate_scale, up, up_scale, *down = weights
    return [x, torch.cat([gate, up]), torch.cat([gate_scale, up_scale]), *down]


def _swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, 1)
    return silu(gate) * up


def _by_last_axis(x: Tensor) -> Quantized:
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / LARGEST
    return quantized(x / scale), scale


def _in_groups(x: Tensor) -> Quantized:
    """DeepGEMM reads a group's scales side by side, in columns that are aligned to 16 bytes."""
    values, scale = _by_last_axis(x.unflatten(1, (-1, BLOCK)))
    columns = torch.nn.functional.pad(scale[..., 0].T, (0, -len(x) % 4)).contiguous()
    return values.flatten(1), columns.T[: len(x)]
