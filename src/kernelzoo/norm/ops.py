"""The public norm functions, with their checks, custom ops and autograd."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.device import describe
from ..runtime.in_place import guard_writes, reject_grad
from ..runtime.op_routes import backward_op, differentiable_op, inference_op
from ..runtime.plans import Planned
from . import launch, portable, sharding
from .dtypes import output_dtypes


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6, *, weight_offset: float = 0.0) -> Tensor:
    """Normalise the last axis of `x` by its root mean square, and scale it by `weight`.

    With n = x * rsqrt(mean(x²) + eps) in fp32, the result is round(n) * weight, as in Llama.
    With a `weight_offset` it is round(n * (weight_offset + weight)); Gemma's offset is 1.
    """
    result: Tensor = _rms_norm(x, weight, eps, weight_offset)
    return result


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Return `(rms_norm(x + residual, ...), x + residual)` from one pass over memory.

    `x` and `residual` share a dtype, except under autocast, where they promote as `+` does.
    """
    if getattr(x, "dtype", None) != getattr(residual, "dtype", None):
        _check_add(x, residual, weight, eps, weight_offset)
        if not torch.is_autocast_enabled(x.device.type):
            checks.dtype("residual", residual, x.dtype, "like x (they may differ under autocast)")
    result: tuple[Tensor, Tensor] = _add_rms_norm(x, residual, weight, eps, weight_offset)
    return result


def fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Add and normalise in place, for inference, with FlashInfer's contract.

    With s = input + residual in fp32, `residual` becomes round(s) and `input` becomes
    round(s * rsqrt(mean(s²) + eps) * weight). It uses programmatic dependent launch where the GPU
    has it, unless `enable_pdl` is False.
    """
    if enable_pdl is None or enable_pdl is True:
        _fused_add_rmsnorm(input, residual, weight, eps)
    else:
        checks.flag("enable_pdl", enable_pdl)
        _fused_add_rmsnorm_without_pdl(input, residual, weight, eps)


def _check(weight: Tensor, eps: float, weight_offset: float, **rows: Tensor) -> None:
    checks.float_tensors(**rows, weight=weight)
    (name, x), *others = rows.items()
    checks.has_axis(name, x)
    for other_name, other in others:
        checks.shape(other_name, other, x.shape, f"like {name}")
    checks.shape("weight", weight, x.shape[-1:], f"the last axis of {name}")
    checks.number("eps", eps, minimum=0)
    checks.number("weight_offset", weight_offset)


def _check_add(x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float) -> None:
    _check(weight, eps, offset, x=x, residual=residual)


def _check_in_place(input: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    _check(weight, eps, 0.0, input=input, residual=residual)
    checks.dtype("residual", residual, input.dtype, "like input")
    reject_grad("add_rms_norm", input=input, residual=residual)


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
def _in_place(tensors: tuple[Tensor, ...], eps: float, pdl: bool) -> Callable[..., None]:
    input, residual, weight = tensors
    _check_in_place(input, residual, weight, eps)
    run: Callable[..., None]
    if (device := describe(input.device)) is None:
        run = partial(portable.in_place, eps=eps)
    else:
        run = launch.in_place(replace(device, allow_pdl=pdl), input, residual, weight, float(eps))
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
    grads: tuple[Tensor, Tensor | None] = _backward(
        grad_normed, grad_summed, *ctx.saved_tensors, *ctx.options, weight_grad
    )
    return grads


def _add_gradients(
    ctx: Any, grad_normed: Tensor | None, grad_summed: Tensor | None
) -> tuple[Tensor | None, ...]:
    grad_x, grad_weight = _gradients(ctx, grad_normed, grad_summed, ctx.needs_input_grad[2])
    return grad_x, grad_x, grad_weight


def _fake(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float
) -> tuple[Tensor, ...]:
    dtypes = output_dtypes(x, residual, weight, offset)
    return tuple(x.new_empty(x.shape, dtype=dtype) for dtype in dtypes)


def _fake_gradients(*arguments: Any) -> tuple[Tensor, Tensor | None]:
    _, _, x, weight, _, _, weight_grad = arguments
    return x.new_empty(x.shape), weight.new_empty(weight.shape) if weight_grad else None


@differentiable_op(
    "rms_norm(Tensor x, Tensor weight, float eps, float weight_offset) -> Tensor",
    check=lambda x, weight, eps, offset: _check(weight, eps, offset, x=x),
    fake=lambda x, *others: _fake(x, None, *others)[0],
    save=lambda ctx, inputs, output: _save(ctx, *inputs),
    backward=lambda ctx, grad: _gradients(ctx, grad, None, ctx.needs_input_grad[1]),
    sharded=sharding.rms_norm,
)
def _rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    return forward_plans.run((x, weight), eps, offset)[0]


@differentiable_op(
    "add_rms_norm(Tensor x, Tensor residual, Tensor weight, float eps, float weight_offset)"
    " -> (Tensor, Tensor)",
    check=_check_add,
    fake=_fake,
    save=lambda ctx, inputs, output: _save(ctx, output[1], *inputs[2:]),
    backward=_add_gradients,
    sharded=sharding.add_rms_norm,
)
def _add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    return forward_plans.run((x, weight, residual), eps, offset)


def _in_place_op(name: str, pdl: bool) -> Callable[..., None]:
    @inference_op(
        f"{name}(Tensor(a0!) input, Tensor(a1!) residual, Tensor weight, float eps) -> ()",
        check=_check_in_place,
        fake=lambda *arguments: None,
        sharded=sharding.in_place,
    )
    def run(input: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
        if input.requires_grad or residual.requires_grad:  # A plan does not know the grad mode.
            reject_grad("add_rms_norm", input=input, residual=residual)
        _in_place.run((input, residual, weight), eps, pdl)

    return run


_fused_add_rmsnorm = _in_place_op("fused_add_rmsnorm", pdl=True)
_fused_add_rmsnorm_without_pdl = _in_place_op("fused_add_rmsnorm_without_pdl", pdl=False)


@backward_op(
    "rms_norm_backward(Tensor grad_normed, Tensor? grad_summed, Tensor x, Tensor weight,"
    " float eps, float weight_offset, bool weight_grad) -> (Tensor, Tensor)",
    fake=_fake_gradients,
)
def _backward(
    grad_normed: Tensor, grad_summed: Tensor | None, x: Tensor, weight: Tensor, *options: Any
) -> tuple[Tensor, Tensor | None]:
    tensors = (grad_normed, x, weight) + (() if grad_summed is None else (grad_summed,))
    return backward_plans.run(tensors, *options)
