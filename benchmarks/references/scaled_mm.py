"""What the FP8 linear layers compute. The GEMMs are in fp32, or in fp64 on fp64 inputs."""

import math

from torch import Tensor

from .fp8 import spread, through_fp8
from .mlp import ACTIVATIONS

BLOCK = 128


def fp8_linear(
    x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None = None
) -> Tensor:
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    blocks = list(weight_scale.shape) == [math.ceil(size / BLOCK) for size in weight.shape]
    rows = through_fp8(rows, None, (1, BLOCK) if blocks else "row")
    scale = weight_scale.to(rows.dtype)
    scale = spread(scale, (BLOCK, BLOCK), weight.shape) if blocks else scale.reshape(-1, 1)
    out = rows @ (weight.to(rows.dtype) * scale).T
    return (out if bias is None else out + bias).to(x.dtype).view(*x.shape[:-1], len(weight))


def fp8_gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    gate_scale: Tensor,
    up_weight: Tensor,
    up_scale: Tensor,
    down_weight: Tensor,
    down_scale: Tensor,
    *,
    activation: str = "silu",
) -> Tensor:
    gate, up = fp8_linear(x, gate_weight, gate_scale), fp8_linear(x, up_weight, up_scale)
    return fp8_linear(ACTIVATIONS[activation](gate) * up, down_weight, down_scale)
