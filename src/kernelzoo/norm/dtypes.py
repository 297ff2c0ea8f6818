"""Which dtypes the norms return, and in which they keep their sums.

A sum in fp32 is off by a few roundings, by an amount that depends on its order. Half-precision
results cannot show that. Where an fp32 result could, sums are kept in fp64.
"""

import torch
from torch import Tensor


def output_dtypes(
    x: Tensor, residual: Tensor | None, weight: Tensor, offset: float
) -> tuple[torch.dtype, torch.dtype]:
    """Return the dtypes of the normed values and the sum, promoted as transformers' norms do."""
    summed = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    return (torch.promote_types(summed, weight.dtype) if offset == 0 else summed), summed


def forward_sums_in_fp64(x: Tensor, residual: Tensor | None) -> bool:
    return (
        torch.promote_types(x.dtype, (x if residual is None else residual).dtype) == torch.float32
    )


def backward_sums_in_fp64(x: Tensor, weight: Tensor, offset: float) -> bool:
    # Without an offset, the weight's gradient is made of values already rounded to x's dtype.
    return x.dtype == torch.float32 or (weight.dtype == torch.float32 and offset != 0)
