"""The FP8 ops in plain PyTorch, for CPU tensors."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.sizes import ceil_div
from .arguments import FP8, Block

_FP8_MAX = torch.finfo(FP8).max


def quantized(values: Tensor) -> Tensor:
    return values.clamp(-_FP8_MAX, _FP8_MAX).to(FP8)


def _projected(x: Tensor, weight: Tensor, alpha: float, bias: Tensor) -> Tensor:
    # Summed in fp64, so that a token's result does not depend on the batch around it.
    acc = x.double() @ weight.double().T
    return acc.float() * alpha + bias.float()


def block(names: tuple[str, ...], *arguments: Any) -> Tensor:
    """Takes the tensors of these names, and then the scales."""
    *tensors, (up_alpha, down_alpha, input_scale, hidden_scale) = arguments
    block = Block(**dict(zip(names, tensors, strict=True)))
    x = block.x
    if block.up_inverse_scale is not None:
        x = quantized(x.float() * block.up_inverse_scale.float() / input_scale)
    projected = _projected(x, block.up_weight, up_alpha, block.up_bias).contiguous()
    activated = torch.nn.functional.gelu(projected, approximate="tanh")
    hidden = quantized(activated * block.down_inverse_scale.float() / hidden_scale)
    if block.hidden_scratch is not None:
        block.hidden_scratch.view(-1)[: hidden.numel()] = hidden.view(-1)
    result = _projected(hidden, block.down_weight, down_alpha, block.down_bias)
    if block.gate is not None:
        result *= block.gate
    out = block.residual.new_empty(block.out_shape) if block.out is None else block.out
    return out.copy_(result + block.residual)


def quantize(x: Tensor, block_shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Takes [matrices, rows, columns], and returns one scale for each block of each matrix."""
    (count, rows, columns), (height, width) = x.shape, block_shape
    down, across = ceil_div(rows, height), ceil_div(columns, width)
    padding = (0, across * width - columns, 0, down * height - rows)
    blocks = torch.nn.functional.pad(x.float(), padding).view(count, down, height, across, width)
    amax = blocks.nan_to_num(0, 0, 0).abs().amax((2, 4), keepdim=True)
    scale = (amax / _FP8_MAX).clamp(min=torch.finfo().tiny).masked_fill(amax == 0, 1)
    values = quantized(blocks / scale).view(count, down * height, across * width)
    return values[:, :rows, :columns].contiguous(), scale
