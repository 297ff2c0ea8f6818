"""A residual add, its norm and the linear layers after that, as one step of eager autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..norm.ops import backward_plans, forward_plans
from ..runtime.dispatch import eager_apply
from ..runtime.replay import Replayed, Results
from .ops import (
    Gradients,
    first_order,
    flattened,
    needs_input,
    output_count,
    planned,
    run_backward,
    to_keep,
)
from .records import Layer


def normed_block(
    x: Tensor,
    update: Tensor | None,
    norm: tuple[Tensor, float, float],
    layers: Sequence[Layer],
    activation: str | None = None,
    group: Any = None,
) -> tuple[Tensor, ...]:
    """Return x plus any `update`, the norm of that, and then `linear_block`'s results for the norm.

    `norm` is a weight, eps and a weight offset. The tensors are plain ones, and all but the
    adapters have one dtype. The gradients that meet at x and at the norm are added inside the
    kernels that compute them. With a process `group`, each of its ranks has the whole of x and some
    rows of each weight.
    """
    parameters, keys, settings = flattened(x, layers, activation)
    others = keys, (settings, norm[1:], group)
    results: tuple[Tensor, ...] = _apply(x, update, norm[0], others, *parameters)
    return results


@Replayed
def _forward(tensors: list[Any], settings: Any, options: Any, trains_down: bool) -> Results:
    x, update, weight, keys, *parameters = tensors
    if update is None:
        normed = forward_plans.run((x, weight), *options)[0]
    else:
        normed, x = forward_plans.run((update, weight, x), *options)
    block = planned(x.shape, parameters, *settings)
    outputs, kept = block.forward(normed := normed.contiguous(), parameters, keys)
    return [x, normed, *outputs, *to_keep(kept, trains_down, settings[0])]


@Replayed
def _backward(tensors: list[Any], plan: Any, needs: tuple[bool, ...], overwrite: bool) -> Results:
    """The tensors are what the forward pass saved, and then the gradients of its results."""
    (settings, options, group), (for_x, for_update, for_weight, _, *wanted) = plan, needs
    activation, count = settings[0], 2 + output_count(settings)
    x, weight, normed, keys, *kept = tensors[:-count]
    grad_stream, grad_normed, *grads = tensors[-count:]
    tensors.clear()  # The block frees the hidden values as soon as it can.
    parameters, kept = kept[: len(wanted)], kept[len(wanted) :]
    dense = []
    for place, grad in enumerate(grads):
        if grad is None:  # Nothing used that output, so its parameters get no gradient.
            own = slice(0, 12) if activation else slice(4 * place, 4 * place + 4)
            grad = x.new_zeros((*x.shape[:-1], len(parameters[own.stop - 4])))
            wanted[own] = [False] * (own.stop - own.start)
        dense.append(grad.contiguous())
    if normed is None and needs_input(wanted, activation):
        normed = forward_plans.run((x, weight), *options)[0].contiguous()
    wanted.insert(0, for_x or for_update or for_weight)
    block = planned(x.shape, parameters, *settings)
    total, *found = block.backward(dense, normed, parameters, kept, keys, wanted, overwrite)
    if total is None:
        return None, None, None, None, *found
    if group is not None:
        torch.distributed.all_reduce(total, group=group)
    if grad_normed is not None:
        total += grad_normed
    given = (total, x, weight) if grad_stream is None else (total, x, weight, grad_stream)
    grad_x, grad_weight = backward_plans.run(given, *options, for_weight)
    return grad_x, grad_x if for_update else None, grad_weight, None, *found


class NormedBlock(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, update: Tensor | None, weight: Tensor, others: Any, *parameters: Any
    ) -> tuple[Tensor, ...]:
        keys, (settings, options, _) = others
        trains_down, count = ctx.needs_input_grad[-4], 2 + output_count(settings)
        tensors = [x, update, weight, keys, *parameters]
        results = _forward.run(tensors, settings, options, trains_down)
        # The backward pass computes the normed values again, unless it keeps larger ones anyway.
        normed = results[1] if settings[0] and trains_down else None
        ctx.save_for_backward(results[0], weight, normed, keys, *parameters, *results[count:])
        ctx.set_materialize_grads(False)
        ctx.plan, ctx.owns_outputs = others[1], True
        return tuple(results[:count])

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: list[Any], overwrite: bool, *grads: Tensor | None) -> Gradients:
        saved += grads
        options = ctx.plan, ctx.needs_input_grad, overwrite
        if ctx.plan[2] is not None:  # A plan would keep the process group alive.
            return tuple(_backward.function(saved, *options))
        return tuple(run_backward(_backward, saved, *options))


_apply = eager_apply(NormedBlock)
