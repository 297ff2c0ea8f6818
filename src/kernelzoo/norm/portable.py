"""The norms in plain PyTorch, for CPU tensors."""

import torch
from torch import Tensor

from .dtypes import backward_sums_in_fp64, forward_sums_in_fp64


def _mean(values: Tensor, fp64: bool) -> Tensor:
    return values.mean(-1, keepdim=True, dtype=torch.float64 if fp64 else None)


def _inverse_rms(values: Tensor, eps: float, fp64: bool) -> Tensor:
    return _mean(values * values, fp64).add_(eps).rsqrt_().float()


def forward(
    x: Tensor, weight: Tensor, residual: Tensor | None = None, *, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    """Return the normed values, and what was normed: x, or its sum with the residual."""
    summed = x if residual is None else (x + residual).contiguous()
    values = summed.contiguous().float()
    normed = values * _inverse_rms(values, eps, forward_sums_in_fp64(x, residual))
    if offset == 0:
        return normed.to(summed.dtype) * weight, summed
    return normed.mul_(weight.float() + offset).to(summed.dtype), summed


def in_place(input: Tensor, residual: Tensor, weight: Tensor, *, eps: float) -> None:
    summed = (input.float() + residual).contiguous()
    residual.copy_(summed)
    summed *= _inverse_rms(summed, eps, forward_sums_in_fp64(input, residual))
    input.copy_(summed.mul_(weight.detach()))


def backward(
    grad_normed: Tensor,
    x: Tensor,
    weight: Tensor,
    grad_summed: Tensor | None = None,
    *,
    eps: float,
    offset: float,
    weight_grad: bool,
) -> tuple[Tensor, Tensor | None]:
    fp64 = backward_sums_in_fp64(x, weight, offset)
    dtype = torch.float64 if fp64 else torch.float32
    values, grad = x.contiguous().to(dtype), grad_normed.contiguous().to(dtype)
    inverse_rms = _mean(values * values, fp64).add_(eps).rsqrt_()
    normed = values * inverse_rms
    scaled = grad * (weight.to(dtype) + offset)
    along = _mean(scaled * normed, fp64)
    grad_x = scaled.addcmul_(normed, along, value=-1).mul_(inverse_rms)
    if grad_summed is not None:
        grad_x += grad_summed
    if not weight_grad:
        return grad_x.to(x.dtype), None
    if offset == 0 and weight.dtype == torch.float32:
        # The weight multiplied the rounded values, and its gradient is fine enough to show it.
        normed = normed.to(x.dtype).to(dtype)
    products = normed.mul_(grad)
    return grad_x.to(x.dtype), products.sum_to_size(weight.shape).to(weight.dtype)
