"""`gated_mlp`, with its checks, custom ops and autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.device import describe
from ..runtime.dispatch import NAMESPACE, autocasting, eager_apply, is_eager, take_saved
from ..runtime.layout import row_count
from ..runtime.plans import Planned
from . import routes
from .activation_ops import ACTIVATIONS


def gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    *,
    activation: str = "gelu_tanh",
) -> Tensor:
    """Return down(act(gate(x)) * up(x)), with weights laid out as `nn.Linear`'s.

    `activation` is "gelu_tanh", "gelu" or "silu". The four tensors share a dtype, except under
    autocast, which casts them as it does for a linear layer.
    """
    tensors: tuple[Tensor, ...] = (x, gate_weight, up_weight, down_weight)
    eager = is_eager(*tensors)
    if not eager or autocasting():
        checks.float_tensors(
            x=x, gate_weight=gate_weight, up_weight=up_weight, down_weight=down_weight
        )
        if not x.is_meta and torch.is_autocast_enabled(x.device.type):
            tensors = tuple(t.to(torch.get_autocast_dtype(x.device.type)) for t in tensors)
    recording = torch.is_grad_enabled()
    keep_hidden = recording and down_weight.requires_grad
    keep_projected = recording and (
        x.requires_grad or gate_weight.requires_grad or up_weight.requires_grad
    )
    result: Tensor
    if not eager:
        _check(tensors, activation)
        result = _forward_op(*tensors, activation, keep_hidden, keep_projected)[0]
    elif keep_hidden or keep_projected:
        result = _apply(*tensors, activation, keep_hidden, keep_projected)
    else:
        result = _forward.run(tensors, activation, False, False)[0]
    return result


def _check(tensors: tuple[Tensor, ...], activation: str) -> None:
    x, gate, up, down = tensors
    weights = {"gate_weight": gate, "up_weight": up, "down_weight": down}
    checks.float_tensors(x=x, **weights)
    checks.has_axis("x", x)
    for name, weight in weights.items():
        checks.dtype(name, weight, x.dtype, "like x (they may differ under autocast)")
        if weight.dim() != 2:
            raise ValueError(f"{name} has shape {list(weight.shape)}; expected two axes")
    width = gate.shape[0]
    checks.shape("gate_weight", gate, (width, x.shape[-1]), "ending like x")
    checks.shape("up_weight", up, gate.shape, "like gate_weight")
    checks.shape("down_weight", down, (down.shape[0], width), "a column for each gate_weight row")
    checks.choice("activation", activation, ACTIVATIONS)


@Planned
def _forward(
    tensors: tuple[Tensor, ...], activation: str, keep_hidden: bool, keep_projected: bool
) -> Callable[..., routes.Forward]:
    _check(tensors, activation)
    device = describe(tensors[0].device)
    return routes.forward(device, tensors, activation, keep_hidden, keep_projected)


@Planned
def _projected_gradient(
    tensors: tuple[Tensor, ...], activation: str, overwrite: bool
) -> Callable[..., Tensor]:
    grad, down_weight, projected = tensors
    checks.float_tensors(grad=grad, down_weight=down_weight, projected=projected)
    expected = (row_count(grad), 2 * down_weight.shape[1])
    checks.shape("projected", projected, expected, "as the forward pass returns it")
    plan = routes.projected_gradient(
        describe(grad.device), grad, down_weight, activation, overwrite
    )
    # A hook on saved tensors may have laid it out anew.
    return lambda grad, down_weight, projected: plan(grad, down_weight, projected.contiguous())


def _backward(
    tensors: list[Tensor], activation: str, for_x: bool, for_weights: bool, overwrite: bool
) -> tuple[Tensor, Tensor]:
    """Return the gradients of x and of the stacked gate and up weights, or empty ones."""
    grad, x, gate_weight, up_weight, down_weight, projected = tensors
    grad = _projected_gradient.run((grad, down_weight, projected), activation, overwrite)
    return (
        routes.input_gradient(grad, x, gate_weight, up_weight) if for_x else x.new_empty(0),
        routes.weight_gradient(grad, x) if for_weights else x.new_empty(0),
    )


def _save(
    ctx: Any, inputs: tuple[Any, ...], hidden: Tensor | None, projected: Tensor | None
) -> None:
    *tensors, ctx.activation, keep_hidden, keep_projected = inputs
    ctx.save_for_backward(
        *tensors, hidden if keep_hidden else None, projected if keep_projected else None
    )
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor | None, *, private: bool) -> tuple[Tensor | None, ...]:
    """`private` says that no caller has seen the saved projections."""
    if grad is None:
        return (None,) * 7
    for_x, for_gate, for_up, for_down, *_ = ctx.needs_input_grad
    # Under create_graph the custom ops are recorded, so that a second derivative raises.
    eager = is_eager(grad) and not torch.is_grad_enabled()
    (*tensors, hidden, projected), last_use = (
        take_saved(ctx) if eager else (ctx.saved_tensors, False)
    )
    eager = eager and is_eager(*tensors)
    for_projected = for_x or for_gate or for_up
    if (for_down and hidden is None) or (for_projected and projected is None):
        # The forward pass was traced while these needed no gradient.
        _, hidden, projected = _forward_op(*tensors, ctx.activation, for_down, for_projected)
    grad_x = grad_gate = grad_up = grad_down = None
    if for_down:
        grad_down = (
            routes.weight_gradient(grad, hidden) if eager else _down_op(grad, hidden, *tensors[:3])
        )
    del hidden  # Its memory serves the gradients below.
    if for_projected:
        tensors = [grad, *tensors, projected]
        options = (ctx.activation, for_x, for_gate or for_up)
        if eager:
            grad_x, stacked = _backward(tensors, *options, overwrite=private and last_use)
        else:
            grad_x, stacked = _backward_op(tensors, *options)
        grad_gate, grad_up = stacked.tensor_split(2)
    return (
        grad_x if for_x else None,
        grad_gate if for_gate else None,
        grad_up if for_up else None,
        grad_down,
        None,
        None,
        None,
    )


class _GatedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        out, hidden, projected = _forward.run(inputs[:4], *inputs[4:])
        _save(ctx, inputs, hidden, projected)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, grads[0], private=True)


_apply = eager_apply(_GatedMLP)


@torch.library.custom_op(f"{NAMESPACE}::gated_mlp", mutates_args=())
def _forward_op(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    activation: str,
    keep_hidden: bool,
    keep_projected: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, the hidden values and both projections. Those not kept are empty."""
    tensors = (x, gate_weight, up_weight, down_weight)
    out, *kept = _forward.run(tensors, activation, keep_hidden, keep_projected)
    hidden, projected = (x.new_empty(0) if tensor is None else tensor for tensor in kept)
    return out, hidden, projected


@torch.library.custom_op(f"{NAMESPACE}::gated_mlp_backward_down", mutates_args=())
def _down_op(
    grad: Tensor, hidden: Tensor, x: Tensor, gate_weight: Tensor, up_weight: Tensor
) -> Tensor:
    """The last three arguments only tell autograd what the hidden values depend on."""
    return routes.weight_gradient(grad, hidden)


@torch.library.custom_op(f"{NAMESPACE}::gated_mlp_backward", mutates_args=())
def _backward_op(
    tensors: list[Tensor], activation: str, for_x: bool, for_weights: bool
) -> tuple[Tensor, Tensor]:
    return _backward(tensors, activation, for_x, for_weights, overwrite=False)


@_forward_op.register_fake
def _(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    activation: str,
    keep_hidden: bool,
    keep_projected: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = row_count(x), gate_weight.shape[0]
    return (
        x.new_empty((*x.shape[:-1], down_weight.shape[0])),
        x.new_empty((rows, width) if keep_hidden else (0,)),
        x.new_empty((rows, 2 * width) if keep_projected else (0,)),
    )


@_down_op.register_fake
def _(grad: Tensor, hidden: Tensor, *sources: Tensor) -> Tensor:
    return grad.new_empty((grad.shape[-1], hidden.shape[1]))


@_backward_op.register_fake
def _(
    tensors: list[Tensor], activation: str, for_x: bool, for_weights: bool
) -> tuple[Tensor, Tensor]:
    x, (width, depth) = tensors[1], tensors[2].shape
    stacked = (2 * width, depth) if for_weights else (0,)
    return x.new_empty(x.shape if for_x else (0,)), x.new_empty(stacked)


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    _save(ctx, inputs, *output[1:])


_forward_op.register_autograd(
    lambda ctx, grad, *unused: _gradients(ctx, grad, private=False), setup_context=_set_up
)
