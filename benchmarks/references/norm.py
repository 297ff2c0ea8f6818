"""What the norms compute. On fp64 inputs every rounding below vanishes."""

import torch
from torch import Tensor


def _widen(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _normalise(values: Tensor, eps: float) -> Tensor:
    return values * torch.rsqrt(values.pow(2).mean(-1, keepdim=True) + eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6, *, weight_offset: float = 0.0) -> Tensor:
    normed = _normalise(_widen(x), eps)
    if weight_offset == 0:
        return normed.to(x.dtype) * weight
    return (normed * (weight_offset + _widen(weight))).to(x.dtype)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    summed = x + residual
    return rms_norm(summed, weight, eps, weight_offset=weight_offset), summed


def fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """Return what the op leaves in `input` and in `residual`."""
    summed = _widen(input) + residual
    return (_normalise(summed, eps) * weight).to(input.dtype), summed.to(residual.dtype)
