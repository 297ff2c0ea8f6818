"""`geglu` and `swiglu`, with their checks, custom ops and autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime import checks, layout
from ..runtime.device import describe
from ..runtime.op_routes import backward_op, differentiable_op
from ..runtime.plans import Planned
from . import routes, sharding

ACTIVATIONS = ("gelu_tanh", "gelu", "silu")


def geglu(gate: Tensor, up: Tensor, *, approximate: str = "tanh") -> Tensor:
    """Return gelu(gate) * up. `approximate` is "tanh", or "none" for exact GELU."""
    checks.choice("approximate", approximate, ("tanh", "none"))
    return gated_activation(gate, up, "gelu_tanh" if approximate == "tanh" else "gelu")


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return silu(gate) * up."""
    return gated_activation(gate, up, "silu")


def gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    result: Tensor = _gated_activation(gate, up, activation)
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


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    gate, up, ctx.activation = inputs
    ctx.save_for_backward(gate, up)


@differentiable_op(
    "gated_activation(Tensor gate, Tensor up, str activation) -> Tensor",
    check=lambda gate, up, activation: _check(activation, gate=gate, up=up),
    fake=lambda gate, up, activation: gate.new_empty(gate.shape),
    save=_save,
    backward=lambda ctx, grad: _gradients(grad, *ctx.saved_tensors, ctx.activation),
    sharded=sharding.activation,
)
def _gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return _forward.run((gate, up), activation)


@backward_op(
    "gated_activation_backward(Tensor grad, Tensor gate, Tensor up, str activation)"
    " -> (Tensor, Tensor)",
    fake=lambda grad, gate, *_: (gate.new_empty(gate.shape), gate.new_empty(gate.shape)),
)
def _gradients(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    return _backward.run((grad, gate, up), activation)
