"""`gated_mlp`, with its checks, custom ops and autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.device import describe
from ..runtime.dispatch import may_autocast
from ..runtime.layout import row_count
from ..runtime.op_routes import backward_op, differentiable_op, records_gradient, take_saved
from ..runtime.plans import Planned
from . import routes, sharding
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
    if may_autocast():
        checks.float_tensors(
            x=x, gate_weight=gate_weight, up_weight=up_weight, down_weight=down_weight
        )
        if not x.is_meta and torch.is_autocast_enabled(x.device.type):
            dtype = torch.get_autocast_dtype(x.device.type)
            x, gate_weight, up_weight, down_weight = (
                t.to(dtype) for t in (x, gate_weight, up_weight, down_weight)
            )
    keep_hidden = records_gradient(down_weight)
    keep_projected = records_gradient(x, gate_weight, up_weight)
    result: Tensor = _gated_mlp(
        x, gate_weight, up_weight, down_weight, activation, keep_hidden, keep_projected
    )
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


@Planned
def _input_gradient(tensors: tuple[Tensor, ...]) -> Callable[..., None]:
    grad, gate_weight, up_weight, out = tensors
    checks.float_tensors(grad=grad, gate_weight=gate_weight, up_weight=up_weight, x=out)
    for name, weight in (("gate_weight", gate_weight), ("up_weight", up_weight)):
        checks.dtype(name, weight, grad.dtype, "like the gradient")
        checks.shape(name, weight, (grad.shape[1] // 2, out.shape[-1]), "as in the forward pass")
    checks.shape("grad", grad, (row_count(out), grad.shape[1]), "a row for each of x's")
    return routes.input_gradient(describe(grad.device), len(grad), gate_weight, up_weight)


def _fake(*arguments: Any) -> routes.Forward:
    x, gate_weight, _, down_weight, _, keep_hidden, keep_projected = arguments
    rows, width = row_count(x), gate_weight.shape[0]
    return (
        x.new_empty((*x.shape[:-1], down_weight.shape[0])),
        x.new_empty((rows, width)) if keep_hidden else None,
        x.new_empty((rows, 2 * width)) if keep_projected else None,
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: routes.Forward) -> None:
    *tensors, ctx.activation, keep_hidden, keep_projected = inputs
    _, hidden, projected = output
    ctx.save_for_backward(
        *tensors, hidden if keep_hidden else None, projected if keep_projected else None
    )
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return ()
    for_x, for_gate, for_up, for_down, *_ = ctx.needs_input_grad
    (*tensors, hidden, projected), overwrite = take_saved(ctx, grad)
    for_weights = for_gate or for_up
    for_projected = for_x or for_weights
    if (for_down and hidden is None) or (for_projected and projected is None):
        # The forward pass was traced while these needed no gradient.
        recompute = _gated_mlp.all_outputs  # type: ignore[attr-defined]
        _, hidden, projected = recompute(*tensors, ctx.activation, for_down, for_projected)

    grad_x = grad_gate = grad_up = None
    grad_down = _backward_down(grad, hidden, *tensors[:3]) if for_down else None
    del hidden  # Its memory serves the gradients below.
    if for_projected:
        grad_x, stacked = _backward(
            [grad, *tensors, projected], ctx.activation, for_x, for_weights, overwrite=overwrite
        )
        if for_weights:
            grad_gate, grad_up = stacked.tensor_split(2)
    return grad_x, grad_gate, grad_up, grad_down


@differentiable_op(
    "gated_mlp(Tensor x, Tensor gate_weight, Tensor up_weight, Tensor down_weight,"
    " str activation, bool keep_hidden, bool keep_projected) -> (Tensor, Tensor, Tensor)",
    check=lambda *arguments: _check(arguments[:4], arguments[4]),
    fake=_fake,
    save=_save,
    backward=_gradients,
    sharded=sharding.gated_mlp,
    saved_outputs=True,
)
def _gated_mlp(
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    activation: str,
    keep_hidden: bool,
    keep_projected: bool,
) -> routes.Forward:
    """Return the output, and the hidden values and both projections if they are to be kept."""
    return _forward.run((x, gate, up, down), activation, keep_hidden, keep_projected)


@backward_op(
    "gated_mlp_backward_down(Tensor grad, Tensor hidden, Tensor x, Tensor gate_weight,"
    " Tensor up_weight) -> Tensor",
    fake=lambda grad, hidden, *_: grad.new_empty((grad.shape[-1], hidden.shape[1])),
)
def _backward_down(grad: Tensor, hidden: Tensor, *sources: Tensor) -> Tensor:
    """The `sources` only tell autograd what the hidden values depend on."""
    return routes.weight_gradient(grad, hidden)


def _fake_gradients(
    tensors: Sequence[Tensor], activation: str, for_x: bool, for_weights: bool
) -> tuple[Tensor | None, Tensor | None]:
    x, (width, k) = tensors[1], tensors[2].shape
    return (
        x.new_empty(x.shape) if for_x else None,
        x.new_empty((2 * width, k)) if for_weights else None,
    )


@backward_op(
    "gated_mlp_backward(Tensor[] tensors, str activation, bool for_x, bool for_weights)"
    " -> (Tensor, Tensor)",
    fake=_fake_gradients,
)
def _backward(
    tensors: Sequence[Tensor],
    activation: str,
    for_x: bool,
    for_weights: bool,
    *,
    overwrite: bool = False,
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of x and of the stacked gate and up weights."""
    grad, x, gate_weight, up_weight, down_weight, projected = tensors
    grad = _projected_gradient.run((grad, down_weight, projected), activation, overwrite)
    grad_x = x.new_empty(x.shape) if for_x else None
    if grad_x is not None:
        _input_gradient.run((grad, gate_weight, up_weight, grad_x))
    return grad_x, routes.weight_gradient(grad, x) if for_weights else None
