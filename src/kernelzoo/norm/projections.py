"""A norm and the linear layers after it as one step of eager autograd, as in an attention block."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..runtime.blas import add_gemm, as_matrix, gemm
from ..runtime.dispatch import eager_apply
from .ops import backward_plans, forward_plans


def normed_projections(
    x: Tensor, weight: Tensor, eps: float, offset: float, group: Any, *linears: Tensor | None
) -> tuple[Tensor, ...]:
    """Return x for the residual path, its norm, and then each linear layer's projection of that.

    `linears` are the layers' matrices and then their biases, or None. The tensors are plain ones of
    one dtype. The normed values are not kept, and the gradients that meet at x and at the norm are
    added inside the kernels that compute them. With a process `group`, each of its ranks has the
    whole of x and some rows of each matrix.
    """
    results: tuple[Tensor, ...] = _apply(x, weight, (eps, offset, group), *linears)
    return results


class _NormedProjections(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, settings: Any, *linears: Any
    ) -> tuple[Tensor, ...]:
        *ctx.options, ctx.group = settings
        matrices, biases = linears[: len(linears) // 2], linears[len(linears) // 2 :]
        ctx.save_for_backward(x, weight, *matrices)
        ctx.set_materialize_grads(False)
        normed = forward_plans.run((x, weight), *ctx.options)[0]
        pairs = zip(matrices, biases, strict=True)
        return x, normed, *[torch.nn.functional.linear(normed, *pair) for pair in pairs]

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, grad_residual: Tensor | None, grad_normed: Tensor | None, *grads: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        x, weight, *matrices = ctx.saved_tensors
        _, for_weight, _, *wanted = ctx.needs_input_grad
        count = len(matrices)
        rows = {place: as_matrix(grad) for place, grad in enumerate(grads) if grad is not None}
        of_linears: list[Tensor | None] = [None] * len(wanted)
        normed = as_matrix(forward_plans.run((x, weight), *ctx.options)[0]) if any(wanted) else x
        for place, grad in rows.items():
            of_linears[place] = gemm(grad.T, normed) if wanted[place] else None
            of_linears[count + place] = grad.sum(0) if wanted[count + place] else None
        del normed
        total = None
        for place, grad in rows.items():
            if total is None:
                total = gemm(grad, matrices[place])
            else:
                add_gemm(total, grad, matrices[place])
        if total is None:
            total = torch.zeros_like(x) if grad_normed is None else grad_normed
        else:
            total = total.view(x.shape)
            if ctx.group is not None:
                torch.distributed.all_reduce(total, group=ctx.group)
            if grad_normed is not None:
                total += grad_normed
        tensors = (total, x, weight, *([] if grad_residual is None else [grad_residual]))
        return *backward_plans.run(tensors, *ctx.options, for_weight), None, *of_linears


_apply = eager_apply(_NormedProjections)
