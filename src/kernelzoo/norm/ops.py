"""The public norm functions, with their checks, custom ops and autograd."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.device import describe
from ..runtime.dispatch import NAMESPACE, eager_apply, is_eager
from ..runtime.in_place import guard_writes, reject_grad
from ..runtime.plans import Planned
from . import launch, portable
from .dtypes import output_dtypes


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6, *, weight_offset: float = 0.0) -> Tensor:
    """Normalise the last axis of `x` by its root mean square, and scale it by `weight`.

    With n = x * rsqrt(mean(x²) + eps) in fp32, the result is round(n) * weight, as in Llama.
    With a `weight_offset` it is round(n * (weight_offset + weight)); Gemma's offset is 1.
    """
    result: Tensor
    if not is_eager(x, weight):
        _check(weight, eps, weight_offset, x=x)
        result = _rms_norm_op(x, weight, eps, weight_offset)
    elif (x.requires_grad or weight.requires_grad) and torch.is_grad_enabled():
        result = _apply(x, None, weight, eps, weight_offset)
    else:
        result = forward_plans.run((x, weight), eps, weight_offset)[0]
    return result


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Return `(rms_norm(x + residual, ...), x + residual)` from one pass over memory.

    `x` and `residual` share a dtype, except under autocast, where they promote as `+` does.
    """
    eager = is_eager(x, residual, weight)
    if not eager or x.dtype != residual.dtype:
        _check(weight, eps, weight_offset, x=x, residual=residual)
        if x.dtype != residual.dtype and not torch.is_autocast_enabled(x.device.type):
            checks.dtype("residual", residual, x.dtype, "like x (they may differ under autocast)")
    result: tuple[Tensor, Tensor]
    if not eager:
        result = _add_rms_norm_op(x, residual, weight, eps, weight_offset)
    elif (
        x.requires_grad or residual.requires_grad or weight.requires_grad
    ) and torch.is_grad_enabled():
        result = _apply(x, residual, weight, eps, weight_offset)
    else:
        result = forward_plans.run((x, weight, residual), eps, weight_offset)
    return result


def fused_add_rmsnorm(input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> None:
    """Add and normalise in place, for inference, with FlashInfer's contract.

    With s = input + residual in fp32, `residual` becomes round(s) and `input` becomes
    round(s * rsqrt(mean(s²) + eps) * weight).
    """
    eager = is_eager(input, residual, weight)
    if not eager:
        _check_in_place(input, residual, weight, eps)
    if input.requires_grad or residual.requires_grad:
        reject_grad("add_rms_norm", input=input, residual=residual)
    if eager:
        _in_place.run((input, residual, weight), eps)
    else:
        _fused_add_rmsnorm_op(input, residual, weight.detach(), eps)


def _check(weight: Tensor, eps: float, weight_offset: float, **rows: Tensor) -> None:
    checks.float_tensors(**rows, weight=weight)
    (name, x), *others = rows.items()
    checks.has_axis(name, x)
    for other_name, other in others:
        checks.shape(other_name, other, x.shape, f"like {name}")
    checks.shape("weight", weight, x.shape[-1:], f"the last axis of {name}")
    checks.number("eps", eps, minimum=0)
    checks.number("weight_offset", weight_offset)


def _check_in_place(input: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    _check(weight, eps, 0.0, input=input, residual=residual)
    checks.dtype("residual", residual, input.dtype, "like input")


@Planned
def forward_plans(
    tensors: tuple[Tensor, ...], eps: float, offset: float
) -> Callable[..., tuple[Tensor, Tensor]]:
    x, weight, *optional = tensors
    residual = optional[0] if optional else None
    _check(weight, eps, offset, x=x, **({} if residual is None else {"residual": residual}))
    if (device := describe(x.device)) is None:
        return partial(portable.forward, eps=eps, offset=offset)
    return launch.forward(device, x, residual, weight, float(eps), float(offset))


@Planned
def _in_place(tensors: tuple[Tensor, ...], eps: float) -> Callable[..., None]:
    input, residual, weight = tensors
    _check_in_place(input, residual, weight, eps)
    run: Callable[..., None]
    if (device := describe(input.device)) is None:
        run = partial(portable.in_place, eps=eps)
    else:
        run = launch.in_place(device, input, residual, weight, float(eps))
    return guard_writes(
        run, written={"input": input, "residual": residual}, read={"weight": weight}
    )


@Planned
def backward_plans(
    tensors: tuple[Tensor, ...], eps: float, offset: float, weight_grad: bool
) -> Callable[..., tuple[Tensor, Tensor | None]]:
    grad_normed, x, weight, *optional = tensors
    grad_summed = optional[0] if optional else None
    summed = {} if grad_summed is None else {"grad_summed": grad_summed}
    _check(weight, eps, offset, x=x, grad_normed=grad_normed, **summed)
    if (device := describe(x.device)) is None:
        return partial(portable.backward, eps=eps, offset=offset, weight_grad=weight_grad)
    return launch.backward(
        device, grad_normed, grad_summed, x, weight, float(eps), float(offset), weight_grad
    )


def _save(ctx: Any, normalised: Tensor, weight: Tensor, eps: float, offset: float) -> None:
    ctx.save_for_backward(normalised, weight)
    ctx.set_materialize_grads(False)
    ctx.options = (eps, offset)


def _gradients(
    ctx: Any, grad_normed: Tensor | None, grad_summed: Tensor | None, weight_grad: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of what was normalised and of the weight."""
    if grad_normed is None:
        return grad_summed, None
    x, weight = ctx.saved_tensors
    tensors = (grad_normed, x, weight) + (() if grad_summed is None else (grad_summed,))
    # Under create_graph the custom op is recorded, so that a second derivative raises.
    if is_eager(*tensors) and not torch.is_grad_enabled():
        return backward_plans.run(tensors, *ctx.options, weight_grad)
    grad_x, grad_weight = _backward_op(
        grad_normed, grad_summed, x, weight, *ctx.options, weight_grad
    )
    return grad_x, grad_weight if weight_grad else None


def _add_norm_backward(
    ctx: Any, grad_normed: Tensor | None, grad_summed: Tensor | None = None
) -> tuple[Tensor | None, ...]:
    _, residual_grad, weight_grad, *_ = ctx.needs_input_grad
    grad_x, grad_weight = _gradients(ctx, grad_normed, grad_summed, weight_grad)
    return grad_x, grad_x if residual_grad else None, grad_weight, None, None


class _RMSNorm(torch.autograd.Function):
    """Both differentiable norms in eager mode."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float
    ) -> Tensor | tuple[Tensor, Tensor]:
        tensors = (x, weight) if residual is None else (x, weight, residual)
        normed, summed = forward_plans.run(tensors, eps, offset)
        _save(ctx, summed, weight, eps, offset)
        return normed if residual is None else (normed, summed)

    backward = staticmethod(_add_norm_backward)


_apply = eager_apply(_RMSNorm)


@torch.library.custom_op(f"{NAMESPACE}::rms_norm", mutates_args=())
def _rms_norm_op(x: Tensor, weight: Tensor, eps: float, weight_offset: float) -> Tensor:
    return forward_plans.run((x, weight), eps, weight_offset)[0]


@torch.library.custom_op(f"{NAMESPACE}::add_rms_norm", mutates_args=())
def _add_rms_norm_op(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, weight_offset: float
) -> tuple[Tensor, Tensor]:
    return forward_plans.run((x, weight, residual), eps, weight_offset)


@torch.library.custom_op(f"{NAMESPACE}::fused_add_rmsnorm", mutates_args=("input", "residual"))
def _fused_add_rmsnorm_op(input: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    _in_place.run((input, residual, weight), eps)


@torch.library.custom_op(f"{NAMESPACE}::rms_norm_backward", mutates_args=())
def _backward_op(
    grad_normed: Tensor,
    grad_summed: Tensor | None,
    x: Tensor,
    weight: Tensor,
    eps: float,
    weight_offset: float,
    weight_grad: bool,
) -> tuple[Tensor, Tensor]:
    tensors = (grad_normed, x, weight) + (() if grad_summed is None else (grad_summed,))
    grad_x, grad_weight = backward_plans.run(tensors, eps, weight_offset, weight_grad)
    return grad_x, weight.new_empty(0) if grad_weight is None else grad_weight


@_rms_norm_op.register_fake
def _(x: Tensor, weight: Tensor, eps: float, weight_offset: float) -> Tensor:
    return x.new_empty(x.shape, dtype=output_dtypes(x, None, weight, weight_offset)[0])


@_add_rms_norm_op.register_fake
def _(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, weight_offset: float
) -> tuple[Tensor, ...]:
    dtypes = output_dtypes(x, residual, weight, weight_offset)
    return tuple(x.new_empty(x.shape, dtype=dtype) for dtype in dtypes)


@_backward_op.register_fake
def _(
    grad_normed: Tensor,
    grad_summed: Tensor | None,
    x: Tensor,
    weight: Tensor,
    eps: float,
    weight_offset: float,
    weight_grad: bool,
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape if weight_grad else 0)


_rms_norm_op.register_autograd(
    lambda ctx, grad: (*_gradients(ctx, grad, None, ctx.needs_input_grad[1]), None, None),
    setup_context=lambda ctx, inputs, output: _save(ctx, *inputs),
)
_add_rms_norm_op.register_autograd(
    _add_norm_backward,
    setup_context=lambda ctx, inputs, output: _save(ctx, output[1], *inputs[2:]),
)
