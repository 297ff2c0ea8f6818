"""Linear layers as one step of autograd, in eager mode and under `torch.compile`.

The input and the weights are plain tensors of one dtype, with at least one row. Adapters may have
any float dtype. They are multiplied in the weights', as under autocast.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..runtime import checks
from ..runtime.dispatch import NAMESPACE, eager_apply
from ..runtime.op_routes import take_saved
from ..runtime.plans import Planned
from ..runtime.replay import Replayed, Results
from . import blocks, deferred, dropout
from .records import Layer

Gradients = tuple[Tensor | None, ...]


def linear_block(
    x: Tensor, layers: Sequence[Layer], activation: str | None = None
) -> tuple[Tensor, ...]:
    """Return the outputs of up to three layers, or with an `activation` that of their gated MLP."""
    parameters, keys, settings = flattened(x, layers, activation)
    results: tuple[Tensor, ...]
    if is_compiling():
        results = _Traced.apply(x, keys, settings, *parameters)  # type: ignore[no-untyped-call]
    else:
        results = _apply(x, (keys, settings), *parameters)
    return results


def flattened(x: Tensor, layers: Sequence[Layer], activation: str | None) -> tuple[Any, ...]:
    """Return a block's parameters, new keys for its dropout, and the settings of its plan."""
    weights, _, _, _, scales, dropouts = zip(*layers, strict=True)
    keys = None
    if any(dropouts):
        width = max([weight.shape[1] for weight in weights])
        keys = dropout.draw_keys(len(layers), width, prod(x.shape[:-1]), x.device)
    parameters = [tensor for layer in layers for tensor in layer[:4]]
    return parameters, keys, (activation, scales, dropouts)


def _check(width: int, layers: Sequence[Layer], activation: str | None) -> None:
    like = layers[0].weight
    for place, (weight, bias, a, b, _, _) in enumerate(layers):
        given = {"weight": weight, "bias": bias, "lora_A": a, "lora_B": b}
        checks.float_tensors(first=like, **{n: t for n, t in given.items() if t is not None})
        checks.dtype("weight", weight, like.dtype, "like the first layer's")
        k = len(like) if activation and place == 2 else width
        rows = len(like) if activation and place == 1 else len(weight)
        checks.shape("weight", weight, (rows, k), "ending like its input")
        if a is not None and b is not None:
            checks.shape("lora_A", a, (len(a), k), "ending like its input")
            checks.shape("lora_B", b, (rows, len(a)), "the layer's width and the rank")


@Planned
def _plans(
    tensors: tuple[Tensor, ...], absent: tuple[bool, ...], shape: Sequence[int], *settings: Any
) -> Callable[..., Any]:
    activation, scales, dropouts = settings
    given = iter(tensors)
    flat: list[Any] = [None if missing else next(given) for missing in absent]
    pairs = enumerate(zip(scales, dropouts, strict=True))
    layers = [Layer._make((*flat[4 * place : 4 * place + 4], *pair)) for place, pair in pairs]
    _check(shape[-1], layers, activation)
    leading = tuple(shape[:-1])
    block = (
        blocks.Mlp(leading, layers, activation) if activation else blocks.Linears(leading, layers)
    )
    return lambda *tensors: block


def planned(shape: Sequence[int], parameters: Sequence[Any], *settings: Any) -> Any:
    tensors = tuple([tensor for tensor in parameters if tensor is not None])
    return _plans.run(tensors, tuple([tensor is None for tensor in parameters]), shape, *settings)


def output_count(settings: Any) -> int:
    activation, scales, _ = settings
    return 1 if activation else len(scales)


def needs_input(wanted: Sequence[bool], activation: str | None) -> bool:
    """Whether the `wanted` gradients of the parameters depend on the block's input."""
    return any(wanted[: 8 if activation else None])


def to_keep(kept: Sequence[Any], trains_down: bool, activation: str | None) -> Sequence[Any]:
    """A frozen down layer has no use for the hidden values."""
    return [*kept[:-1], None] if activation and not trains_down else kept


def run_backward(steps: Replayed, tensors: list[Any], *options: Any) -> Results:
    """A deferred gradient is no buffer that a replay could allocate."""
    return (steps.function if deferred.awaited else steps.run)(tensors, *options)


@Replayed
def _forward_steps(tensors: list[Any], settings: Any, trains_down: bool) -> Results:
    x, keys, *parameters = tensors
    outputs, kept = planned(x.shape, parameters, *settings).forward(x, parameters, keys)
    return [*outputs, *to_keep(kept, trains_down, settings[0])]


@Replayed
def _backward_steps(
    tensors: list[Any], shape: Sequence[int], settings: Any, wanted: Sequence[bool], overwrite: bool
) -> Results:
    """The tensors are the outputs' gradients, x, the keys, the parameters, and what was kept."""
    count, size = output_count(settings), len(wanted) - 1
    grads, (x, keys, *kept) = tensors[:count], tensors[count:]
    tensors.clear()  # The block frees the hidden values as soon as it can.
    parameters, kept = kept[:size], kept[size:]
    block = planned(shape, parameters, *settings)
    found: Results = block.backward(grads, x, parameters, kept, keys, wanted, overwrite)
    return found


def first_order(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """Decorates `backward(ctx, saved, overwrite, *grads)`, which may empty the `saved` list."""

    def run(ctx: Any, *grads: Tensor | None) -> Gradients:
        given = [grad for grad in grads if grad is not None]
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        (*saved,), overwrite = take_saved(ctx, given[0])
        if not torch.is_grad_enabled():
            return backward(ctx, saved, overwrite, *grads)
        with torch.no_grad():
            found = backward(ctx, [*saved], overwrite, *grads)
        results: Gradients = _NoSecondDerivative.apply(found, *saved, *grads)  # type: ignore[no-untyped-call]
        return results

    return run


class _NoSecondDerivative(torch.autograd.Function):
    """It ties gradients to their sources, so that a second derivative is never silently zero."""

    @staticmethod
    def forward(ctx: Any, gradients: Gradients, *sources: Tensor | None) -> Gradients:
        return gradients

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError("a patched model's linear layers have no second derivative; unpatch it")


class LinearBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, others: Any, *parameters: Any) -> tuple[Tensor, ...]:
        keys, settings = others
        wanted, count = ctx.needs_input_grad[2:], output_count(settings)
        results = _forward_steps.run([x := x.contiguous(), keys, *parameters], settings, wanted[-4])
        needed = needs_input(wanted, settings[0])
        ctx.save_for_backward(x if needed else None, keys, *parameters, *results[count:])
        ctx.plan, ctx.owns_outputs = (x.shape, settings), True
        return tuple(results[:count])

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: list[Any], overwrite: bool, *grads: Tensor) -> Gradients:
        saved[:0] = [grad.contiguous() for grad in grads]
        wanted = ctx.needs_input_grad[0], *ctx.needs_input_grad[2:]
        grad_x, *found = run_backward(_backward_steps, saved, *ctx.plan, wanted, overwrite)
        return grad_x, None, *found


_apply = eager_apply(LinearBlock)

# The custom ops below are called only from compiled graphs. Without `torch.library.custom_op`'s
# wrappers, each call takes less host time.
_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_SETTINGS = "str? activation, float[] scales, float[] dropouts"


def _custom_op(schema: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    def define(run: Callable[..., Any]) -> Any:
        name = _library.define(schema, tags=(torch.Tag.needs_exact_strides,))
        _library.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)
        return getattr(getattr(torch.ops, NAMESPACE), name).default

    return define


def _fake_forward(x: Tensor, parameters: list[Any], keys: Any, activation: Any, *_: Any) -> Any:
    weights, rows = parameters[::4], prod(x.shape[:-1])
    ranks = [0 if a is None else blocks.padded(a.shape[0]) for a in parameters[2::4]]
    kept = [sum(ranks[:2]), ranks[2], 2 * weights[0].shape[0]] if activation else [sum(ranks)]
    shapes = [(*x.shape[:-1], weight.shape[0]) for weight in weights[2 if activation else 0 :]]
    return [x.new_empty(shape) for shape in (*shapes, *[(rows, width) for width in kept])]


@_custom_op(
    f"linear_block(Tensor x, Tensor?[] parameters, Tensor? keys, {_SETTINGS}) -> Tensor[]",
    _fake_forward,
)
def _forward(x: Tensor, parameters: list[Any], keys: Any, *given: Any) -> list[Tensor]:
    """Return the outputs, and then what is kept but for the hidden values."""
    settings = given[0], *map(tuple, given[1:])
    results = _forward_steps.run([x.contiguous(), keys, *parameters], settings, False)
    results = results[:-1] if settings[0] else results
    return [x.new_empty((prod(x.shape[:-1]), 0)) if t is None else t for t in results]


def _fake_backward(grads: Any, x: Tensor, parameters: list[Any], *others: Any) -> list[Tensor]:
    pairs = zip((x, *parameters), others[2], strict=True)
    return [tensor.new_empty(tensor.shape) for tensor, wanted in pairs if wanted]


@_custom_op(
    "linear_block_backward(Tensor[] grads, Tensor x, Tensor?[] parameters, Tensor[] kept,"
    f" Tensor? keys, bool[] wanted, {_SETTINGS}) -> Tensor[]",
    _fake_backward,
)
def _backward(grads: list[Tensor], x: Tensor, parameters: list[Any], *others: Any) -> list[Tensor]:
    """Return the wanted gradients."""
    kept, keys, wanted, activation, scales, dropouts = others
    tensors = [*[t.contiguous() for t in (*grads, x)], keys, *parameters, *kept, None]
    settings = activation, tuple(scales), tuple(dropouts)
    found = run_backward(_backward_steps, tensors, x.shape, settings, tuple(wanted), False)
    return [grad for grad, asked in zip(found, wanted, strict=True) if asked]


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, keys: Any, settings: Any, *parameters: Any) -> Any:
        results = _forward(x, list(parameters), keys, *settings)
        count = output_count(settings)
        ctx.save_for_backward(x, keys, *parameters, *results[count:])
        ctx.settings = settings
        ctx.wanted = [tensor is not None and tensor.requires_grad for tensor in (x, *parameters)]
        return tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (x, keys, *tensors), count = ctx.saved_tensors, len(ctx.wanted) - 1
        parameters, kept = tensors[:count], tensors[count:]
        found = iter(_backward(list(grads), x, parameters, kept, keys, ctx.wanted, *ctx.settings))
        grad_x, *others = [next(found) if wanted else None for wanted in ctx.wanted]
        return grad_x, None, None, *others
