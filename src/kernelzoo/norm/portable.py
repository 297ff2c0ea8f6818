"""The norms in plain PyTorch, for CPU tensors."""

import torch
from torch import Tensor

from .dtypes import backward_sums_in_fp64, forward_sums_in_fp64


def _widen(tensor: Tensor, fp64: bool) -> Tensor:
    return tensor.contiguous().to(torch.float64 if fp64 else torch.float32)


def _inverse_rms(values: Tensor, eps: float) -> Tensor:
    return (values * values).mean(-1, keepdim=True).add_(eps).rsqrt_()


def forward(
    x: Tensor, weight: Tensor, residual: Tensor | None = None, *, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    """Return the normed values, and what was normed: x, or its sum with the residual."""
    summed = x if residual is None else (x + residual).contiguous()
    fp64 = forward_sums_in_fp64(x, residual)
    values = _widen(summed, fp64)
    normed = values * _inverse_rms(values, eps)
    if offset == 0:
        return normed.to(summed.dtype) * weight, summed
    return normed.mul_(_widen(weight, fp64) + offset).to(summed.dtype), summed


def in_place(input: Tensor, residual: Tensor, weight: Tensor, *, eps: float) -> None:
    # Widening always copies here: halves become fp32, and fp32 becomes fp64.
    summed = _widen(input, forward_sums_in_fp64(input, residual)).add_(residual)
    residual.copy_(summed)
    input.copy_(summed.mul_(_inverse_rms(summed, eps)).mul_(weight.detach()))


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
    values, grad = _widen(x, fp64), _widen(grad_normed, fp64)
    inverse_rms = _inverse_rms(values, eps)
    normed = values * inverse_rms
    scaled = grad * (_widen(weight, fp64) + offset)
    along = (scaled * normed).mean(-1, keepdim=True)
    grad_x = scaled.addcmul_(normed, along, value=-1).mul_(inverse_rms)
    if grad_summed is not None:
        grad_x += grad_summed
    if not weight_grad:
        return grad_x.to(x.dtype), None
    if offset == 0 and weight.dtype == torch.float32 and not fp64:
        # The weight multiplied the rounded values, and its gradient is fine enough to show it.
        normed = _widen(normed.to(x.dtype), fp64)
    return grad_x.to(x.dtype), normed.mul_(grad).sum_to_size(weight.shape).to(weight.dtype)
