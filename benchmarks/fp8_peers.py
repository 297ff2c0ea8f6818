"""The FP8 blocks on cuBLAS, as `torch._scaled_mm` with compiled steps between the GEMMs."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu

from kernelzoo_bench.case import Function

from .peers import compiled
from .references.fp8 import requantized


def scaled_mm(region: str, up_alpha: float, down_alpha: float) -> Function:
    """The GEMMs give bf16, which is less exact than the definition and faster than fp32."""
    one, up, down = (torch.tensor(value, device="cuda") for value in (1.0, up_alpha, down_alpha))

    def projected(x: Tensor, weight: Tensor, alpha: Tensor, bias: Tensor) -> Tensor:
        return torch._scaled_mm(x, weight.T, alpha, one, out_dtype=torch.bfloat16).float() + bias

    def block(x: Tensor, weights: tuple[Tensor, ...], hidden_scale: float) -> Tensor:
        up_weight, up_bias, inverse_scale, down_weight, down_bias = weights
        activated = gelu(projected(x, up_weight, up, up_bias), approximate="tanh")
        hidden = requantized(activated, inverse_scale, hidden_scale)
        return projected(hidden, down_weight, down, down_bias)

    def gated(x: Tensor, *rest: Any) -> Tensor:
        gate, residual, _, _, hidden_scale = rest[5:]
        result: Tensor = block(x, rest[:5], hidden_scale) * gate + residual
        return result.to(residual.dtype)

    def plain(x: Tensor, inverse_scale: Tensor, *rest: Any) -> Tensor:
        residual, _, _, input_scale, hidden_scale = rest[5:]
        quantized = requantized(x, inverse_scale, input_scale)
        result: Tensor = block(quantized, rest[:5], hidden_scale) + residual
        return result.to(residual.dtype)

    return compiled(gated if region == "gated" else plain)()
