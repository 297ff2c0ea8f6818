"""What the FP8 ops compute, step by step, in fp32. Given fp64 tensors, the steps are in fp64."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import gelu, pad

FP8 = torch.float8_e4m3fn
LARGEST = 448.0


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def quantized(values: Tensor) -> Tensor:
    return values.clamp(-LARGEST, LARGEST).to(FP8)


def requantized(values: Tensor, inverse_scale: Tensor, scale: float) -> Tensor:
    return quantized(_wide(values) * _wide(inverse_scale) / scale)


def projected(x: Tensor, weight: Tensor, alpha: float, bias: Tensor) -> Tensor:
    bias = _wide(bias)
    return alpha * (x.to(bias.dtype) @ weight.to(bias.dtype).T) + bias


def hidden(
    x: Tensor, weight: Tensor, bias: Tensor, inverse_scale: Tensor, alpha: float, scale: float
) -> Tensor:
    activated = gelu(projected(x, weight, alpha, bias), approximate="tanh")
    return requantized(activated, inverse_scale, scale)


def fp8_ffn_gated(
    x: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_inverse_scale: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    gate: Tensor,
    residual: Tensor,
    up_alpha: float,
    down_alpha: float,
    hidden_scale: float,
) -> Tensor:
    h = hidden(x, up_weight, up_bias, down_inverse_scale, up_alpha, hidden_scale)
    return (projected(h, down_weight, down_alpha, down_bias) * gate + residual).to(residual.dtype)


def fp8_ffn_residual(
    x: Tensor,
    up_inverse_scale: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_inverse_scale: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    residual: Tensor,
    up_alpha: float,
    down_alpha: float,
    input_scale: float,
    hidden_scale: float,
) -> Tensor:
    q = requantized(x, up_inverse_scale, input_scale)
    h = hidden(q, up_weight, up_bias, down_inverse_scale, up_alpha, hidden_scale)
    return (projected(h, down_weight, down_alpha, down_bias) + residual).to(residual.dtype)


def _scale(amax: Tensor) -> Tensor:
    # Over a tensor, since on a GPU torch would multiply by a number's reciprocal.
    scale = amax / torch.full_like(amax, LARGEST)
    return torch.where(amax == 0, 1, scale.clamp(min=torch.finfo(torch.float32).tiny))


def quantize_fp8(
    x: Tensor, *, granularity: str | Sequence[int] = "tensor"
) -> tuple[Tensor, Tensor]:
    x = _wide(x)
    magnitudes = x.abs().nan_to_num(0, 0)
    if isinstance(granularity, str):
        scale = _scale(
            magnitudes.amax(-1, keepdim=True) if granularity == "row" else magnitudes.max()
        )
        return quantized(x / scale), scale
    (height, width), (rows, columns) = granularity, x.shape[-2:]
    magnitudes = pad(magnitudes, (0, -columns % width, 0, -rows % height))
    scale = _scale(magnitudes.unflatten(-1, (-1, width)).unflatten(-3, (-1, height)).amax((-3, -1)))
    each = scale.repeat_interleave(height, -2).repeat_interleave(width, -1)
    return quantized(x / each[..., :rows, :columns]), scale


def spread(scale: Tensor, block: Sequence[int], shape: Sequence[int]) -> Tensor:
    each = scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return each[: shape[0], : shape[1]]


def through_fp8(x: Tensor, static: Tensor | None, granularity: str | Sequence[int]) -> Tensor:
    """Return the values that x has once quantised. Scales and their division are always fp32."""
    if x.numel() == 0:
        return x
    if static is None:
        values, scale = quantize_fp8(x.float(), granularity=granularity)
    else:
        scale = static.float().reshape(1, 1)
        values = quantized(x.float() / scale)
    if not isinstance(granularity, str):
        scale = spread(scale, granularity, x.shape)
    return values.to(torch.promote_types(x.dtype, torch.float32)) * scale
