"""`linear_logprobs`, with its checks, custom ops and autograd.

A token's log-probability depends on its own row of x alone. So under a frozen head the forward pass
computes each row's gradient while it has the logits, and the backward pass only scales them. For
any other gradient, or in fp16, the backward pass computes the logits again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.dispatch import is_eager
from ..runtime.op_routes import backward_op, differentiable_op, records_gradient
from ..runtime.plans import Planned
from . import head, logprobs, sharding
from .arguments import Options, autocast_head, check_head
from .head import Gradients, Wanted
from .logprobs import Settings

_SETTINGS = "float temperature, float? softcap, SymInt ignore_index"


class Logprobs(NamedTuple):
    """Each has the target's shape."""

    logprob: Tensor
    entropy: Tensor
    argmax: Tensor


def linear_logprobs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> Logprobs:
    """Score each token under `softmax(cap(F.linear(x, weight, bias)) / temperature)`.

    Return the target's log-probability and the entropy, which are fp32 and differentiable, and the
    most likely class. An ignored target's log-probability is 0. The logits exist only for a chunk
    of x at a time.
    """
    found = all_statistics(x, weight, target, bias, Settings(temperature, softcap, ignore_index))
    return Logprobs(found[0], found[1], found[2])


def all_statistics(
    x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, settings: Settings
) -> tuple[Tensor, ...]:
    """Return what `logprobs.result_shapes` lists."""
    x, weight, bias = autocast_head(x, weight, target, bias)
    early = records_gradient(x) and not records_gradient(weight, bias)
    early = early and getattr(x, "dtype", None) != torch.float16
    results: tuple[Tensor, ...] = _logprobs(x, weight, target, bias, early, *settings)[:4]
    return results


def _check(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, *given: Any) -> None:
    temperature, softcap, ignore_index = given
    check_head(x, weight, target, bias, Options(ignore_index, "none", 0.0, softcap, 0.0))
    if weight.shape[0] == 0:
        raise ValueError(f"weight has shape {list(weight.shape)}; expected at least one class")
    checks.number("temperature", temperature)
    if temperature <= 0:
        raise ValueError(f"temperature is {temperature}; expected a positive number")


@Planned
def _plans(
    tensors: tuple[Tensor, ...], biased: bool, wanted: Wanted, given: tuple[bool, ...], *rest: Any
) -> Callable[..., Any]:
    """`given` says which gradients the backward pass has. The forward pass leaves it empty."""
    x, weight, target, bias = *tensors[:3], tensors[3] if biased else None
    _check(x, weight, target, bias, *rest)
    plan = logprobs.plan(x, weight, target, wanted, not given, Settings(*rest))

    def run(x: Tensor, weight: Tensor, target: Tensor, *others: Any) -> Any:
        bias, *grads = [t if t is None else t.contiguous() for t in others[-3:]]
        return plan(x, weight, target.contiguous(), bias, *grads)

    return run


def _run(tensors: tuple[Any, ...], wanted: Wanted, grads: tuple[Any, ...], *settings: Any) -> Any:
    bias, given = tensors[3], tuple(grad is not None for grad in grads)
    present, values = tensors[: 3 if bias is None else 4], (bias, *(grads or (None, None)))
    return _plans.run(present, bias is not None, wanted, given, *settings, values=values)


def _fake(x: Tensor, weight: Tensor, target: Tensor, bias: Any, early: bool, *_: Any) -> Any:
    results = [x.new_empty(shape, dtype=dtype) for shape, dtype in logprobs.result_shapes(target)]
    return *results, x.new_empty(x.shape if early else 0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.settings = inputs[5:]
    ctx.save_for_backward(*inputs[:4], output[4] if inputs[4] else None)
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _scaled_rows(rows: Tensor, factors: Tensor) -> Tensor:
    if is_eager((rows, factors)):  # This spares an fp32 copy.
        return torch.mul(rows, factors, out=torch.empty_like(rows))
    return (rows * factors).to(rows.dtype)


def _gradients(ctx: Any, grad: Tensor | None, grad_entropy: Tensor | None, *_: Any) -> Any:
    if grad is None and grad_entropy is None:
        return ()
    for_x, for_weight, _, for_bias, *_ = ctx.needs_input_grad
    x, weight, target, bias, early = ctx.saved_tensors
    only_x = not (for_weight or for_bias or torch.is_grad_enabled())  # Nor under create_graph.
    if only_x and early is not None and grad is not None and grad_entropy is None:
        return (_scaled_rows(early, grad[..., None]),)
    grad = torch.zeros_like(grad_entropy) if grad is None and grad_entropy is not None else grad
    wanted = for_x, for_weight, for_bias
    found = _backward(x, weight, target, bias, grad, grad_entropy, wanted, *ctx.settings)
    return (
        found[0] if for_x else None,
        found[1] if for_weight else None,
        None,
        found[2] if for_bias else None,
    )


@differentiable_op(
    "linear_logprobs(Tensor x, Tensor weight, Tensor target, Tensor? bias, bool early,"
    f" {_SETTINGS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    check=lambda *arguments: _check(*arguments[:4], *arguments[5:]),
    fake=_fake,
    save=_save,
    backward=_gradients,
    sharded=sharding.logprobs,
)
def _logprobs(*arguments: Any) -> tuple[Tensor, ...]:
    """Return the results and then, if `early`, each log-probability's gradient for its row."""
    results, (early, _, _) = _run(arguments[:4], (arguments[4], False, False), (), *arguments[5:])
    return *results, arguments[0].new_empty(0) if early is None else early


@backward_op(
    "linear_logprobs_backward(Tensor x, Tensor weight, Tensor target, Tensor? bias, Tensor grad,"
    f" Tensor? grad_entropy, bool[] wanted, {_SETTINGS}) -> (Tensor, Tensor, Tensor)",
    fake=lambda x, weight, *others: head.fake_gradients(x, weight, others[4]),
)
def _backward(*arguments: Any) -> Gradients:
    gradients: Gradients = _run(arguments[:4], arguments[6], arguments[4:6], *arguments[7:])[1]
    return gradients
