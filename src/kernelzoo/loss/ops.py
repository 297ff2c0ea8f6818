"""`cross_entropy`, with its custom ops and autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.op_routes import backward_op, differentiable_op, records_gradient, take_saved
from ..runtime.plans import Planned
from . import records, routes, sharding
from .arguments import OPTIONS_SCHEMA, Options, check_logits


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
    if inplace_backward is not False:
        checks.flag("inplace_backward", inplace_backward)
    if weight is not None and records_gradient(weight):
        raise ValueError("weight requires grad; expected constant class weights (detach it)")
    result: Tensor = _cross_entropy(
        logits,
        target,
        weight,
        ignore_index,
        reduction,
        label_smoothing,
        softcap,
        z_loss,
        inplace=inplace_backward,
    )
    return result


@Planned
def _forward(
    tensors: tuple[Tensor, ...], given: tuple[Any, ...]
) -> Callable[..., tuple[Tensor, Tensor]]:
    (logits, target, *weight), options = tensors, Options(*given)
    check_logits(logits, target, weight[0] if weight else None, options)
    return routes.forward(logits, target, options)


@Planned
def _backward(
    tensors: tuple[Tensor, ...], overwrite: bool, given: tuple[Any, ...]
) -> Callable[..., Tensor]:
    (logits, target, kept, grad, *weight), options = tensors, Options(*given)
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


def _fake(
    logits: Tensor, target: Tensor, weight: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    return (
        logits.new_empty(routes.loss_shape(target, Options(*options)), dtype=torch.float32),
        logits.new_empty(records.shape(target.numel()), dtype=torch.float64),
    )


def _save(
    ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor], inplace: bool = False
) -> None:
    ctx.save_for_backward(inputs[0], inputs[1], inputs[2], output[1])
    ctx.options, ctx.inplace = inputs[3:], inplace


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    saved, may_overwrite = take_saved(ctx, grad)
    return (_gradient(*saved, grad, *ctx.options, ctx.inplace and may_overwrite),)


def _with_every_record_defined(*arguments: Any) -> tuple[Tensor, Tensor]:
    loss, kept = _loss_and_records(*arguments)
    if Options(*arguments[3:]).reduction == "none":
        kept[0] = 0  # Nothing reads or writes it, but a custom op's outputs must all be defined.
    return loss, kept


def _loss_and_records(
    logits: Tensor, target: Tensor, weight: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    tensors = (logits, target) if weight is None else (logits, target, weight)
    return _forward.run(tensors, options)


_cross_entropy = differentiable_op(
    f"cross_entropy(Tensor logits, Tensor target, Tensor? weight, {OPTIONS_SCHEMA})"
    " -> (Tensor, Tensor)",
    check=lambda logits, target, weight, *rest: check_logits(
        logits, target, weight, Options(*rest)
    ),
    fake=_fake,
    save=_save,
    backward=_gradients,
    sharded=sharding.cross_entropy,
    saved_outputs=True,
    as_custom_op=_with_every_record_defined,
)(_loss_and_records)


@backward_op(
    "cross_entropy_backward(Tensor logits, Tensor target, Tensor? weight, Tensor kept,"
    f" Tensor grad, {OPTIONS_SCHEMA}) -> Tensor",
    fake=lambda logits, *_: logits.new_empty(logits.shape),
)
def _gradient(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    kept: Tensor,
    grad: Tensor,
    *options: Any,
    overwrite: bool = False,
) -> Tensor:
    tensors = (logits, target, kept, grad) + (() if weight is None else (weight,))
    return _backward.run(tensors, overwrite, options)
