"""`linear_cross_entropy`, with its custom ops and autograd.

The gradients are linear in the loss's own. So where that is one number, the forward pass computes
them while it has each piece's logits, and the backward pass only scales them. A batch of one
piece keeps its logits' gradient instead of the weight's. With a gradient for each row, or in fp16,
the backward pass computes the logits again, which is a fourth matrix product.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.dispatch import NAMESPACE, autocasting, eager_apply, is_eager, take_saved
from ..runtime.plans import Planned
from . import head, portable, routes, short_head
from .arguments import Options, check_head, check_head_types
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
    """Return `cross_entropy(F.linear(x, weight, bias), target, ...)`, a piece of x at a time.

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
    eager = is_eager(x, weight, target, *(t for t in (bias, expected) if t is not None))
    if not eager or autocasting():
        check_head_types(x, weight, target, bias)
        if not x.is_meta and torch.is_autocast_enabled(x.device.type):
            dtype = torch.get_autocast_dtype(x.device.type)
            x, weight, bias = (
                x.to(dtype),
                weight.to(dtype),
                None if bias is None else bias.to(dtype),
            )
    wanted = _NOTHING
    if torch.is_grad_enabled():
        wanted = (x.requires_grad, weight.requires_grad, bias is not None and bias.requires_grad)
    # In fp16 the gradients would underflow without the loss scale, which comes with `backward`.
    early = wanted if options.reduction != "none" and x.dtype != torch.float16 else _NOTHING
    result: Tensor
    if not eager:
        check_head(x, weight, target, bias, options)
        result = _forward_op(x, weight, target, bias, expected, list(early), *options)[0]
    elif any(wanted):
        result = _apply(x, weight, target, bias, expected, early, options)
    else:
        result = _run(x, weight, target, bias, None, _NOTHING, options)[0]
    return result


@Planned
def _head(
    tensors: tuple[Tensor, ...], options: Options, wanted: Wanted, biased: bool, early: bool
) -> Callable[..., tuple[Tensor, Gradients]]:
    x, weight, target, *rest = tensors
    check_head(x, weight, target, rest.pop(0) if biased else None, options)
    for grad in rest:
        checks.typed_tensors({"x": (x, checks.FLOATS), "grad": (grad, (torch.float32,))})
        checks.shape("grad", grad, routes.loss_shape(target, options), "like the loss")
    defer = early and wanted[1] and head.deferred_shape(x, weight) is not None
    short = None if biased else short_head.plan(x, weight, target, options, wanted, defer)
    run = short or head.plan(x, weight, target, options, wanted, defer)
    if biased:
        return lambda x, weight, target, bias, grad=None: run(x, weight, target, bias, grad)
    return lambda x, weight, target, grad=None: run(x, weight, target, None, grad)


@Planned
def _rescale(tensors: tuple[Tensor, ...]) -> Callable[..., Tensor]:
    return routes.rescale(tensors[0])


def _run(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    grad: Tensor | None,
    wanted: Wanted,
    options: Options,
    *,
    early: bool = False,
) -> tuple[Tensor, Gradients]:
    grad = grad.contiguous() if grad is not None and any(wanted) else None
    tensors = (x, weight, target, *(t for t in (bias, grad) if t is not None))
    return _head.run(tensors, options, wanted, bias is not None, early)


def _save(
    ctx: Any, inputs: tuple[Any, ...], early: Wanted, options: Options, gradients: Gradients
) -> None:
    ctx.save_for_backward(
        *inputs, *(g if e else None for g, e in zip(gradients, early, strict=True))
    )
    ctx.set_materialize_grads(False)
    ctx.options, ctx.early = options, early


def _gradients(ctx: Any, grad: Tensor | None, *, private: bool) -> tuple[Tensor | None, ...]:
    """`private` says that no caller has seen the early gradients."""
    if grad is None:
        return (None,) * 4
    for_x, for_weight, _, for_bias, *_ = ctx.needs_input_grad
    wanted = (for_x, for_weight, for_bias)
    # Under create_graph the custom op is recorded, so that a second derivative raises.
    recording = torch.is_grad_enabled()
    eager = is_eager(grad) and not recording
    saved, last_use = take_saved(ctx) if eager else (ctx.saved_tensors, False)
    eager = eager and is_eager(*(t for t in saved if t is not None))
    x, weight, target, bias, expected, *found = saved
    if not recording and all(early or not w for early, w in zip(ctx.early, wanted, strict=True)):
        for place, gradient in enumerate(found):
            if wanted[place] and eager:
                own = gradient.contiguous() if private and last_use else _dense_copy(gradient)
                found[place] = _rescale.run((own, grad, *(() if expected is None else (expected,))))
            elif wanted[place]:
                found[place] = portable.rescaled(gradient, grad, expected)
        if for_weight and head.deferred_shape(x, weight):
            found[1] = head.deferred_gradient(found[1], x, weight)
    elif eager:
        found = list(_run(x, weight, target, bias, grad, wanted, ctx.options)[1])
    else:
        found = list(_backward_op(x, weight, target, bias, grad, list(wanted), *ctx.options))
    grad_x, grad_weight, grad_bias = (g if w else None for g, w in zip(found, wanted, strict=True))
    return grad_x, grad_weight, None, grad_bias


def _dense_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        loss, gradients = _run(*inputs, early=True)
        _save(ctx, inputs[:5], *inputs[5:], gradients)  # type: ignore[call-arg]
        return loss

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, grads[0], private=True), None, None, None


_apply = eager_apply(_LinearCrossEntropy)


@torch.library.custom_op(f"{NAMESPACE}::linear_cross_entropy", mutates_args=())
def _forward_op(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    expected: Tensor | None,
    early: list[bool],
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    softcap: float | None,
    z_loss: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the loss and the gradients of x, the weight and the bias, empty unless `early`.

    For a batch of one piece, the gradient of its logits stands in for the weight's.
    """
    if reduction == "none" and any(early):
        raise ValueError("early asks for gradients; expected none with reduction 'none'")
    options = Options(ignore_index, reduction, label_smoothing, softcap, z_loss)
    loss, gradients = _run(x, weight, target, bias, expected, _three(early), options, early=True)
    return loss, *_or_empty(x, gradients)


@torch.library.custom_op(f"{NAMESPACE}::linear_cross_entropy_backward", mutates_args=())
def _backward_op(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    grad: Tensor,
    wanted: list[bool],
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    softcap: float | None,
    z_loss: float,
) -> tuple[Tensor, Tensor, Tensor]:
    options = Options(ignore_index, reduction, label_smoothing, softcap, z_loss)
    return _or_empty(x, _run(x, weight, target, bias, grad, _three(wanted), options)[1])


def _three(flags: list[bool]) -> Wanted:
    for_x, for_weight, for_bias = flags
    return for_x, for_weight, for_bias


def _or_empty(x: Tensor, gradients: Gradients) -> tuple[Tensor, Tensor, Tensor]:
    grad_x, grad_weight, grad_bias = (x.new_empty(0) if g is None else g for g in gradients)
    return grad_x, grad_weight, grad_bias


@_backward_op.register_fake
def _fake_gradients(x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, ...]:
    shapes = zip((x.shape, weight.shape, weight.shape[:1]), others[3], strict=True)
    return tuple(x.new_empty(shape if wanted else (0,)) for shape, wanted in shapes)


@_forward_op.register_fake
def _(x: Tensor, weight: Tensor, target: Tensor, *others: Any) -> tuple[Tensor, ...]:
    loss = x.new_empty(routes.loss_shape(target, Options(*others[3:])), dtype=torch.float32)
    grad_x, grad_weight, grad_bias = _fake_gradients(x, weight, target, *others)
    if others[2][1] and (shape := head.deferred_shape(x, weight)):
        grad_weight = x.new_empty(shape)
    return loss, grad_x, grad_weight, grad_bias


def _set_up(
    ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor, Tensor]
) -> None:
    ctx.mark_non_differentiable(*output[1:])
    _save(ctx, inputs[:5], _three(inputs[5]), Options(*inputs[6:]), output[1:])


_forward_op.register_autograd(
    lambda ctx, grad, *unused: (*_gradients(ctx, grad, private=False), *[None] * 7),
    setup_context=_set_up,
)
