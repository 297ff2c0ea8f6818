"""`linear_cross_entropy`, with its custom ops and autograd.

The gradients are linear in the loss's own gradient. So where that is one number, the forward pass
computes them early, while it has each chunk's logits, and the backward pass only scales them. A
batch of one chunk keeps its logits' gradient instead of the weight's. With a gradient for each row,
or in fp16, the backward pass computes the logits again, which is a fourth GEMM.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.dispatch import is_eager
from ..runtime.op_routes import backward_op, differentiable_op, records_gradient, take_saved
from ..runtime.plans import Planned
from . import fused_head, head, portable, routes, sharding, short_head
from .arguments import OPTIONS_SCHEMA, Options, autocast_head, check_head
from .head import Gradients, Wanted

_NOTHING = (False, False, False)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """Return `cross_entropy(F.linear(x, weight, bias), target, ...)`, a chunk of x at a time.

    x, `weight` and `bias` share a dtype, except under autocast, which casts them as it does for a
    linear layer.
    """
    options = Options(ignore_index, reduction, label_smoothing, softcap, z_loss)
    return head_loss(x, weight, target, bias, None, options)


def head_loss(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    expected: Tensor | None,
    options: Options,
) -> Tensor:
    """`expected` is a guess at the loss's gradient, or None for 1. A right one saves a pass."""
    x, weight, bias = autocast_head(x, weight, target, bias)
    wanted = records_gradient(x), records_gradient(weight), records_gradient(bias)
    # In fp16 the gradients would underflow without the loss scale, which comes with `backward`.
    late = options.reduction == "none" or getattr(x, "dtype", None) == torch.float16
    result: Tensor = _head_loss(
        x, weight, target, bias, expected, _NOTHING if late else wanted, *options
    )
    return result


@Planned
def _head(
    tensors: tuple[Tensor, ...], wanted: Wanted, biased: bool, early: bool, *given: Any
) -> Callable[..., tuple[Tensor, Gradients]]:
    (x, weight, target, *rest), options = tensors, Options(*given)
    check_head(x, weight, target, rest.pop(0) if biased else None, options)
    if early and any(wanted) and options.reduction == "none":
        raise ValueError("early asks for gradients; expected none with reduction 'none'")
    for grad in rest:
        checks.typed_tensors({"x": (x, checks.FLOATS), "grad": (grad, (torch.float32,))})
        checks.shape("grad", grad, routes.loss_shape(target, options), "like the loss")
    defer = early and wanted[1] and head.deferred_shape(x, weight) is not None
    call = x, weight, target, options, wanted, defer
    special = None if biased else short_head.plan(*call) or fused_head.plan(*call)
    run = special or head.plan(*call)
    if biased:
        return lambda x, weight, target, bias, grad=None: run(x, weight, target, bias, grad)
    return lambda x, weight, target, grad=None: run(x, weight, target, None, grad)


@Planned
def _rescale(tensors: tuple[Tensor, ...]) -> Callable[..., Tensor]:
    return routes.rescale(tensors[0])


def _run(*arguments: Any, early: bool) -> tuple[Tensor, Gradients]:
    x, weight, target, bias, grad, wanted = arguments[:6]
    grad = grad.contiguous() if grad is not None and any(wanted) else None
    tensors = (x, weight, target, *(t for t in (bias, grad) if t is not None))
    return _head.run(tensors, wanted, bias is not None, early, *arguments[6:])


def _fake(x: Tensor, weight: Tensor, target: Tensor, *others: Any) -> tuple[Tensor | None, ...]:
    loss = x.new_empty(routes.loss_shape(target, Options(*others[3:])), dtype=torch.float32)
    grad_x, grad_weight, grad_bias = head.fake_gradients(x, weight, others[2])
    if grad_weight is not None and (shape := head.deferred_shape(x, weight)):
        grad_weight = x.new_empty(shape)
    return loss, grad_x, grad_weight, grad_bias


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor | None, ...]) -> None:
    ctx.early, ctx.options = inputs[5], inputs[6:]
    gradients = (g if early else None for g, early in zip(output[1:], ctx.early, strict=True))
    ctx.save_for_backward(*inputs[:5], *gradients)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return ()
    for_x, for_weight, _, for_bias, *_ = ctx.needs_input_grad
    wanted = (for_x, for_weight, for_bias)
    (x, weight, target, bias, expected, *found), overwrite = take_saved(ctx, grad)
    has_all = all(early or not w for early, w in zip(ctx.early, wanted, strict=True))
    if has_all and not torch.is_grad_enabled():  # Under create_graph, `_backward` is recorded.
        for place, gradient in enumerate(found):
            if wanted[place]:
                found[place] = _scaled(gradient, grad, expected, overwrite)
        if for_weight and head.deferred_shape(x, weight):
            found[1] = head.deferred_gradient(found[1], x, weight)
    else:
        found = _backward(x, weight, target, bias, grad, wanted, *ctx.options)
    return found[0], found[1], None, found[2] if for_bias else None


def _scaled(gradient: Tensor, grad: Tensor, expected: Tensor | None, overwrite: bool) -> Tensor:
    scales = (grad,) if expected is None else (grad, expected)
    if overwrite:
        return _rescale.run((gradient.contiguous(), *scales))
    if is_eager((gradient, *scales)):
        return _rescale.run((gradient.clone(memory_format=torch.contiguous_format), *scales))
    return portable.rescaled(gradient, grad, expected)


@differentiable_op(
    "linear_cross_entropy(Tensor x, Tensor weight, Tensor target, Tensor? bias, Tensor? expected,"
    f" bool[] early, {OPTIONS_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
    check=lambda x, weight, target, bias, *rest: check_head(
        x, weight, target, bias, Options(*rest[2:])
    ),
    fake=_fake,
    save=_save,
    backward=_gradients,
    sharded=sharding.head_loss,
    saved_outputs=True,
)
def _head_loss(*arguments: Any) -> tuple[Tensor | None, ...]:
    """Return the loss, and those gradients of x, the weight and the bias that `early` asks for.

    For a batch of one chunk, the gradient of its logits takes the place of the weight's.
    """
    loss, gradients = _run(*arguments, early=True)
    return loss, *gradients


@backward_op(
    "linear_cross_entropy_backward(Tensor x, Tensor weight, Tensor target, Tensor? bias,"
    f" Tensor grad, bool[] wanted, {OPTIONS_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    fake=lambda x, weight, *others: head.fake_gradients(x, weight, others[3]),
)
def _backward(*arguments: Any) -> Gradients:
    return _run(*arguments, early=False)[1]
