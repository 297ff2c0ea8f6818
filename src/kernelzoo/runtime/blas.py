"""GEMMs through torch (cuBLAS on a GPU), in their operands' dtype whatever autocast says."""

import torch
from torch import Tensor

from .dispatch import autocasting

# 256 rows of fp32, the most that one tile takes, then span less than 2 GiB.
_LONGEST_STRIDE = 1 << 21


def gemm(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    if out is None and autocasting():  # Autocast skips a call that has `out`.
        out = left.new_empty((left.shape[0], right.shape[1]))
    return torch.mm(compact(left), compact(right), out=out)


def add_gemm(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to `total`, which has the operands' dtype or is fp32."""
    left, right = compact(left), compact(right)
    if total.is_cuda and total.dtype != left.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))


def compact(matrix: Tensor) -> Tensor:
    """cuBLAS faults on rows that lie gigabytes apart."""
    return matrix.contiguous() if max(matrix.stride()) > _LONGEST_STRIDE else matrix


def as_matrix(tensor: Tensor) -> Tensor:
    if (axes := tensor.dim()) == 2:
        return tensor
    return tensor.flatten(0, -2) if axes > 2 else tensor[None]
