"""A residual add, its norm and the linear layers after that, as one step of eager autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..norm.ops import backward_plans, forward_plans
from ..runtime.dispatch import eager_apply
from .ops import Gradients, first_order, flattened, needs_input, planned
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
    others = keys, settings, norm[1:], group
    results: tuple[Tensor, ...] = _apply(x, update, norm[0], others, *parameters)
    return results


class NormedBlock(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, update: Tensor | None, weight: Tensor, others: Any, *parameters: Any
    ) -> tuple[Tensor, ...]:
        keys, settings, options, group = others
        if update is None:
            normed = forward_plans.run((x, weight), *options)[0]
        else:
            normed, x = forward_plans.run((update, weight, x), *options)
        block, activation = planned(x.shape, parameters, *settings), settings[0]
        outputs, kept = block.forward(normed := normed.contiguous(), parameters, keys)
        # The backward pass computes the normed values again, unless it keeps larger ones anyway.
        keeps = activation and kept[-1] is not None
        ctx.save_for_backward(x, weight, normed if keeps else None, keys, *parameters, *kept)
        ctx.set_materialize_grads(False)
        ctx.plan, ctx.owns_outputs = (block, activation, options, group), True
        return x, normed, *outputs

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: list[Any], overwrite: bool, *given: Tensor | None) -> Gradients:
        grad_stream, grad_normed, *grads = given
        block, activation, options, group = ctx.plan
        for_x, for_update, for_weight, _, *wanted = ctx.needs_input_grad
        x, weight, normed, keys, *kept = saved
        saved.clear()  # The block frees the hidden values as soon as it can.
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
        total, *found = block.backward(dense, normed, parameters, kept, keys, wanted, overwrite)
        if total is None:
            return None, None, None, None, *found
        if group is not None:
            torch.distributed.all_reduce(total, group=group)
        if grad_normed is not None:
            total += grad_normed
        tensors = (total, x, weight) if grad_stream is None else (total, x, weight, grad_stream)
        grad_x, grad_weight = backward_plans.run(tensors, *options, for_weight)
        return grad_x, grad_x if for_update else None, grad_weight, None, *found


_apply = eager_apply(NormedBlock)
