"""Differentiable moves of rows between tokens, batches and ranks, for the modular parts.

`positions` is [tokens, choices], and holds each choice's row, or -1. A row belongs to one token,
which may choose it more than once.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..runtime.op_routes import records_gradient
from . import routes

Move = Callable[[Tensor], Tensor]


def moved(rows: Tensor, there: Move, back: Move) -> Tensor:
    """Return `there(rows)`. That is linear, and `back` is its transpose."""
    if not records_gradient(rows):
        return there(rows)
    result: Tensor = _Moved.apply(rows, there, back)  # type: ignore[no-untyped-call]
    return result


def copied(rows: Tensor, positions: Tensor, copy: Move) -> Tensor:
    """Return `copy(rows)`, which puts each token's row at its `positions`."""

    def back(grad: Tensor) -> Tensor:
        repeated = _same_rows(positions).tril(-1).any(2)
        return routes.combined(grad, positions.masked_fill(repeated, -1), None)

    return moved(rows, copy, back)


def combined(rows: Tensor, positions: Tensor, weights: Tensor | None) -> Tensor:
    """Return each token's weighted sum of the rows at its `positions`."""
    if not records_gradient(rows, weights):
        return routes.combined(rows, positions, weights)
    result: Tensor = _Combined.apply(rows, positions, weights)  # type: ignore[no-untyped-call]
    return result


def _same_rows(positions: Tensor) -> Tensor:
    return positions[:, :, None] == positions[:, None, :]


class _Moved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, there: Move, back: Move) -> Tensor:
        ctx.back = back
        return there(rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.back(grad), None, None


class _Combined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, positions: Tensor, weights: Tensor | None) -> Tensor:
        ctx.shape = rows.shape
        ctx.save_for_backward(rows if ctx.needs_input_grad[2] else None, positions, weights)
        return routes.combined(rows, positions, weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, positions, weights = ctx.saved_tensors
        count, routed, each = ctx.shape[:-1].numel(), positions >= 0, grad[:, None]
        if weights is not None:  # Choices of the same row all write the sum of their gradients.
            totals = torch.where(_same_rows(positions), weights[:, None].float(), 0).sum(2)
            each = (each * totals[..., None]).to(grad.dtype)
        grad_rows = grad.new_zeros((count + 1, grad.shape[1]))
        grad_rows[torch.where(routed, positions, count)] = each
        grad_weights = None if rows is None else torch.zeros_like(weights)
        if rows is not None and count:
            chosen = rows.flatten(0, -2)[positions.clamp(min=0)]
            wide = torch.float64 if grad.dtype == torch.float32 else torch.float32
            sums = (chosen.to(wide) * grad[:, None]).sum(2)
            grad_weights = torch.where(routed, sums, 0).to(weights.dtype)
        return grad_rows[:count].view(ctx.shape), None, grad_weights
