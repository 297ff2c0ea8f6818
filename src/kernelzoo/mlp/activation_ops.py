"""`geglu` and `swiglu`, with their checks, custom ops and autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime import checks, layout
from ..runtime.device import describe
from ..runtime.dispatch import NAMESPACE, eager_apply, is_eager
from ..runtime.plans import Planned
from . import routes

ACTIVATIONS = ("gelu_tanh", "gelu", "silu")


def geglu(gate: Tensor, up: Tensor, *, approximate: str = "tanh") -> Tensor:
    """Return gelu(gate) * up. `approximate` is "tanh", or "none" for exact GELU."""
    checks.choice("approximate", approximate, ("tanh", "none"))
    return gated_activation(gate, up, "gelu_tanh" if approximate == "tanh" else "gelu")


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return silu(gate) * up."""
    return gated_activation(gate, up, "silu")


def gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    result: Tensor
    if not is_eager(gate, up):
        _check(activation, gate=gate, up=up)
        result = _forward_op(gate, up, activation)
    elif (gate.requires_grad or up.requires_grad) and torch.is_grad_enabled():
        result = _apply(gate, up, activation)
    else:
        result = _forward.run((gate, up), activation)
    return result


def _check(activation: str, *, gate: Tensor, **others: Tensor) -> None:
    checks.float_tensors(gate=gate, **others)
    checks.has_axis("gate", gate)
    for name, other in others.items():
        checks.shape(name, other, gate.shape, "like gate")
        checks.dtype(name, other, gate.dtype, "like gate")
    checks.choice("activation", activation, ACTIVATIONS)


@Planned
def _forward(tensors: tuple[Tensor, ...], activation: str) -> Callable[..., Tensor]:
    gate, up = tensors
    _check(activation, gate=gate, up=up)
    new = layout.allocator(gate, gate.dtype)
    fill = routes.activation(describe(gate.device), gate, up, activation)

    def run(gate: Tensor, up: Tensor) -> Tensor:
        fill(gate, up, hidden := new(gate))
        return hidden

    return run


@Planned
def _backward(tensors: tuple[Tensor, ...], activation: str) -> Callable[..., tuple[Tensor, Tensor]]:
    grad, gate, up = tensors
    _check(activation, gate=gate, up=up, grad=grad)
    new = layout.allocator(gate, gate.dtype)
    result = torch.empty(gate.shape, device="meta")
    fill = routes.activation_backward(describe(gate.device), grad, gate, up, result, activation)

    def run(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        results = new(gate), new(gate)
        fill(grad, gate, up, *results)
        return results

    return run


def _save(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> None:
    ctx.save_for_backward(gate, up)
    ctx.activation = activation


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    tensors = (grad, *ctx.saved_tensors)
    # Under create_graph the custom op is recorded, so that a second derivative raises.
    if is_eager(*tensors) and not torch.is_grad_enabled():
        return *_backward.run(tensors, ctx.activation), None
    return *_backward_op(*tensors, ctx.activation), None


class _GatedActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        _save(ctx, gate, up, activation)
        return _forward.run((gate, up), activation)

    backward = staticmethod(_gradients)


_apply = eager_apply(_GatedActivation)


@torch.library.custom_op(f"{NAMESPACE}::gated_activation", mutates_args=())
def _forward_op(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return _forward.run((gate, up), activation)


@torch.library.custom_op(f"{NAMESPACE}::gated_activation_backward", mutates_args=())
def _backward_op(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    return _backward.run((grad, gate, up), activation)


@_forward_op.register_fake
def _(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return gate.new_empty(gate.shape)


@_backward_op.register_fake
def _(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    return gate.new_empty(gate.shape), gate.new_empty(gate.shape)


_forward_op.register_autograd(
    _gradients, setup_context=lambda ctx, inputs, output: _save(ctx, *inputs)
)
