"""A norm and the linear layers after it as one step of eager autograd, as in an attention block."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..runtime.blas import add_gemm, as_matrix, gemm
from ..runtime.dispatch import eager_apply
from .ops import backward_plans, forward_plans


def normed_projections(
    x: Tensor, weight: Tensor, eps: float, offset: float, *matrices: Tensor
) -> tuple[Tensor, ...]:
    """Return x for the residual path, then each matrix's projection of its norm.

    The tensors are plain ones of one dtype. The normed values are not kept, and the gradients that
    meet at x and at the norm are added inside the kernels that compute them.
    """
    results: tuple[Tensor, ...] = _apply(x, weight, eps, offset, *matrices)
    return results


class _NormedProjections(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        ctx.options, matrices = rest[:2], rest[2:]
        ctx.save_for_backward(x, weight, *matrices)
        normed = forward_plans.run((x, weight), *ctx.options)[0]
        return x, *[torch.nn.functional.linear(normed, matrix) for matrix in matrices]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_residual: Tensor, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *matrices = ctx.saved_tensors
        _, for_weight, _, _, *wanted = ctx.needs_input_grad
        rows = [as_matrix(grad) for grad in grads]
        normed = as_matrix(forward_plans.run((x, weight), *ctx.options)[0]) if any(wanted) else x
        of_matrices = [gemm(g.T, normed) if w else None for g, w in zip(rows, wanted, strict=True)]
        del normed
        total = gemm(rows[0], matrices[0])
        for grad, matrix in zip(rows[1:], matrices[1:], strict=True):
            add_gemm(total, grad, matrix)
        tensors = (total.view(x.shape), x, weight, grad_residual)
        return *backward_plans.run(tensors, *ctx.options, for_weight), None, None, *of_matrices


_apply = eager_apply(_NormedProjections)
