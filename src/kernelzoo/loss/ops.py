"""`cross_entropy`, with its custom ops and autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.dispatch import NAMESPACE, eager_apply, is_eager, take_saved
from ..runtime.plans import Planned
from . import records, routes
from .arguments import Options, check_logits


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    inplace_backward: bool = False,
) -> Tensor:
    """Return `F.cross_entropy` of the logits in fp32, with the classes on their last axis.

    `softcap` c first maps each logit z to c * tanh(z / c). `z_loss` adds that multiple of
    logsumexp² for each row that is not ignored. With `inplace_backward` the backward pass may
    write the gradient over the logits. A label out of range raises on a CPU, and gives a NaN loss
    on a GPU.
    """
    options = Options(ignore_index, reduction, label_smoothing, softcap, z_loss)
    tensors = (logits, target) if weight is None else (logits, target, weight)
    eager = is_eager(*tensors)
    if not eager:
        check_logits(logits, target, weight, options)
    if inplace_backward is not False:
        checks.flag("inplace_backward", inplace_backward)
    if weight is not None and weight.requires_grad and torch.is_grad_enabled():
        raise ValueError("weight requires grad; expected constant class weights (detach it)")
    result: Tensor
    if not eager:
        result = _forward_op(logits, target, weight, *options)[0]
    elif logits.requires_grad and torch.is_grad_enabled():
        result = _apply(logits, target, weight, options, inplace_backward)
    else:
        result = _forward.run(tensors, options)[0]
    return result


@Planned
def _forward(tensors: tuple[Tensor, ...], options: Options) -> Callable[..., tuple[Tensor, Tensor]]:
    logits, target, *weight = tensors
    check_logits(logits, target, weight[0] if weight else None, options)
    return routes.forward(logits, target, options)


@Planned
def _backward(
    tensors: tuple[Tensor, ...], options: Options, overwrite: bool
) -> Callable[..., Tensor]:
    logits, target, kept, grad, *weight = tensors
    check_logits(logits, target, weight[0] if weight else None, options)
    checks.typed_tensors(
        {
            "logits": (logits, checks.FLOATS),
            "records": (kept, (torch.float64,)),
            "grad": (grad, (torch.float32,)),
        }
    )
    checks.shape("records", kept, records.shape(target.numel()), "as the forward pass returns them")
    checks.shape("grad", grad, routes.loss_shape(target, options), "like the loss")
    return routes.backward(logits, options, overwrite)


def _gradient(ctx: Any, grad: Tensor, overwrite: bool) -> Tensor:
    # Under create_graph the custom op is recorded, so that a second derivative raises.
    eager = is_eager(grad) and not torch.is_grad_enabled()
    (logits, target, weight, kept), last_use = (
        take_saved(ctx) if eager else (ctx.saved_tensors, False)
    )
    tensors = (logits, target, kept, grad) + (() if weight is None else (weight,))
    if eager and is_eager(*tensors):
        return _backward.run(tensors, ctx.options, overwrite and last_use)
    result: Tensor = _backward_op(logits, target, weight, kept, grad, *ctx.options)
    return result


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, weight: Tensor | None, *rest: Any
    ) -> Tensor:
        ctx.options, ctx.overwrite = rest
        tensors = (logits, target) if weight is None else (logits, target, weight)
        loss, kept = _forward.run(tensors, ctx.options)
        ctx.save_for_backward(logits, target, weight, kept)
        return loss

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _gradient(ctx, grads[0], ctx.overwrite), None, None, None, None


_apply = eager_apply(_CrossEntropy)


@torch.library.custom_op(f"{NAMESPACE}::cross_entropy", mutates_args=())
def _forward_op(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    softcap: float | None,
    z_loss: float,
) -> tuple[Tensor, Tensor]:
    """Return the loss and the rows' records."""
    tensors = (logits, target) if weight is None else (logits, target, weight)
    options = Options(ignore_index, reduction, label_smoothing, softcap, z_loss)
    loss, kept = _forward.run(tensors, options)
    if reduction == "none":
        kept[0] = 0  # Nothing reads or writes it, but an op's outputs must all be defined.
    return loss, kept


@torch.library.custom_op(f"{NAMESPACE}::cross_entropy_backward", mutates_args=())
def _backward_op(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    kept: Tensor,
    grad: Tensor,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    softcap: float | None,
    z_loss: float,
) -> Tensor:
    tensors = (logits, target, kept, grad) + (() if weight is None else (weight,))
    options = Options(ignore_index, reduction, label_smoothing, softcap, z_loss)
    return _backward.run(tensors, options, False)


@_forward_op.register_fake
def _(
    logits: Tensor, target: Tensor, weight: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    return (
        logits.new_empty(routes.loss_shape(target, Options(*options)), dtype=torch.float32),
        logits.new_empty(records.shape(target.numel()), dtype=torch.float64),
    )


@_backward_op.register_fake
def _(logits: Tensor, *others: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.options = Options(*inputs[3:])


_forward_op.register_autograd(
    lambda ctx, grad, unused: (_gradient(ctx, grad, False), *[None] * 7), setup_context=_set_up
)
