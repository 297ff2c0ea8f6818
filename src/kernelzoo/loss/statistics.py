"""Three numbers for each row of logits, from which a loss over any set of classes follows.

They are, in fp64: the logsumexp, the label's logit, and the sum of the logits times their classes'
weights (or zero, without `summed`). Unlike losses, those of several runs of classes combine.
The ops are differentiable, and trust their callers to have checked the arguments.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime import dispatch
from ..runtime.op_routes import backward_op, differentiable_op, take_saved
from ..runtime.plans import Planned
from . import head, launch, portable, routes
from .arguments import Options
from .head import Gradients, Wanted

ELSEWHERE, IGNORED = -1, -2
"""Labels for a row whose class is not among these, and for one that is not even read."""

_OPTIONS = "float? softcap, bool summed"


def head_statistics(
    x: Tensor, weight: Tensor, label: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    """One chunk's logits are kept. Those of a larger batch are computed again for the gradients."""
    if head.deferred_shape(x, weight):
        logits = torch.nn.functional.linear(x, weight, bias)
        result: Tensor = row_statistics(logits, label, None, *options, inplace=True)
    else:
        result = _head_statistics(x, weight, label, bias, *options)
    return result


def _steps(
    like: Tensor, classes: int, softcap: float | None, summed: bool
) -> launch.Steps | portable.Steps:
    options = Options(IGNORED, "none", float(summed), softcap, 0.0)
    if classes == 0:  # There are more ranks than classes.
        return portable.Steps(0, options)
    return routes.steps_for(like.device, classes, options)


def _allocator(label: Tensor) -> Callable[[], Tensor]:
    return dispatch.empty((*label.shape, 3), torch.float64, label.device)


def _fake(label: Tensor) -> Tensor:
    return label.new_empty((*label.shape, 3), dtype=torch.float64)


def _dense(*tensors: Tensor | None) -> tuple[Tensor, ...]:
    """Leave out an optional last one."""
    return tuple(tensor.contiguous() for tensor in tensors if tensor is not None)


@Planned
def _forward(tensors: tuple[Tensor, ...], *options: Any) -> Callable[..., Tensor]:
    logits, new = tensors[0], _allocator(tensors[1])
    fill = _steps(logits, logits.shape[-1], *options).statistics(logits)

    def run(logits: Tensor, label: Tensor, weight: Tensor | None = None) -> Tensor:
        fill(logits, label, weight, statistics := new())
        return statistics

    return run


@Planned
def _backward(tensors: tuple[Tensor, ...], overwrite: bool, *options: Any) -> Callable[..., Tensor]:
    logits = tensors[0]
    fill = _steps(logits, logits.shape[-1], *options).statistics_backward(logits)

    def run(
        logits: Tensor, label: Tensor, kept: Tensor, grad: Tensor, weight: Tensor | None = None
    ) -> Tensor:
        out = logits.detach() if overwrite else logits.new_empty(logits.shape)
        fill(logits, label, weight, kept, grad, out)
        return out

    return run


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor, inplace: bool = False) -> None:
    """`inplace` says that nothing else uses the logits."""
    ctx.save_for_backward(*inputs[:-2], output)
    ctx.options, ctx.inplace = inputs[-2:], inplace


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    saved, may_overwrite = take_saved(ctx, grad)
    return (_gradient(*saved, grad, *ctx.options, ctx.inplace and may_overwrite),)


@differentiable_op(
    f"row_statistics(Tensor logits, Tensor label, Tensor? weight, {_OPTIONS}) -> Tensor",
    check=lambda *arguments: None,
    fake=lambda logits, label, *_: _fake(label),
    save=_save,
    backward=_gradients,
)
def row_statistics(logits: Tensor, label: Tensor, weight: Tensor | None, *options: Any) -> Tensor:
    return _forward.run(_dense(logits, label, weight), *options)


@backward_op(
    "row_statistics_backward(Tensor logits, Tensor label, Tensor? weight, Tensor kept,"
    f" Tensor grad, {_OPTIONS}) -> Tensor",
    fake=lambda logits, *_: logits.new_empty(logits.shape),
)
def _gradient(*arguments: Any, overwrite: bool = False) -> Tensor:
    logits, label, weight, kept, grad, *options = arguments
    return _backward.run(_dense(logits, label, kept, grad, weight), overwrite, *options)


@Planned
def _head_forward(tensors: tuple[Tensor, ...], *options: Any) -> Callable[..., Tensor]:
    x, weight, label = tensors[:3]
    new, step_for = _allocator(label), _steps(x, len(weight), *options).statistics
    in_chunks = head.chunked(x, weight, (False, False, False), False, step_for)

    def run(x: Tensor, weight: Tensor, label: Tensor, bias: Tensor | None = None) -> Tensor:
        in_chunks(x, weight, label.view(-1), bias, None, statistics := new())
        return statistics

    return run


@Planned
def _head_backward(
    tensors: tuple[Tensor, ...], wanted: Wanted, *options: Any
) -> Callable[..., Gradients]:
    x, weight = tensors[:2]
    steps = _steps(x, len(weight), *options)

    def step_for(example: Tensor, first: int) -> launch.Step:
        fill = steps.statistics_backward(example, first)
        return lambda logits, label, kept, grad: fill(logits, label, None, kept, grad, logits)

    in_chunks = head.chunked(x, weight, wanted, False, step_for)
    return lambda x, weight, label, kept, grad, bias=None: in_chunks(
        x, weight, label.view(-1), bias, kept, grad
    )


def _head_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    for_x, for_weight, _, for_bias, *_ = ctx.needs_input_grad
    found = _head_gradient(*ctx.saved_tensors, grad, (for_x, for_weight, for_bias), *ctx.options)
    return found[0], found[1], None, found[2] if for_bias else None


@differentiable_op(
    f"head_statistics(Tensor x, Tensor weight, Tensor label, Tensor? bias, {_OPTIONS}) -> Tensor",
    check=lambda *arguments: None,
    fake=lambda x, weight, label, *_: _fake(label),
    save=_save,
    backward=_head_gradients,
)
def _head_statistics(*arguments: Any) -> Tensor:
    return _head_forward.run(_dense(*arguments[:4]), *arguments[4:])


@backward_op(
    "head_statistics_backward(Tensor x, Tensor weight, Tensor label, Tensor? bias, Tensor kept,"
    f" Tensor grad, bool[] wanted, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    fake=lambda x, weight, *others: head.fake_gradients(x, weight, others[4]),
)
def _head_gradient(*arguments: Any) -> Gradients:
    x, weight, label, bias, kept, grad, *options = arguments
    return _head_backward.run(_dense(x, weight, label, kept, grad, bias), *options)
