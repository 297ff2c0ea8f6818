"""The plans of `fused_moe`: what it checks and binds once for each kind of call, in each pass."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..fp8.quantize_launch import Quantize
from ..runtime import checks
from ..runtime.dispatch import empty
from ..runtime.layout import aligned, dense_and_aligned
from ..runtime.plans import Planned
from . import arguments, routes
from .arguments import Call, Options
from .formats import Gradients, Tokens, Weights, gradient_strides

DIFFERENTIABLE = [Call._fields.index(name) for name in ("hidden_states", *Gradients._fields[1:])]
"""Where in a `Call` the tensors are that have `Gradients`."""

Forward = tuple[Tensor, Tensor | None]
"""The result, and the gate and up projections if they are kept."""


def check(call: Call, options: Options) -> None:
    arguments.check(call, options)
    arguments.check_expert_count(call, options, len(call.w1))


def tensors_of(call: Call) -> tuple[tuple[Tensor, ...], tuple[bool, ...]]:
    """Return a plan's tensors, and which of the optional ones are among them."""
    tensors = (*call[:5], *[tensor for tensor in call[5:] if tensor is not None])
    return tensors, tuple([tensor is not None for tensor in call[5:]])


def _example(tensors: Sequence[Tensor], given: tuple[bool, ...], options: Options) -> Call:
    optional = iter(tensors[5:])
    rest: list[Any] = [*tensors[:5], *[next(optional) if there else None for there in given]]
    call = Call(*rest)
    check(call, options)
    arguments.check_device(call)
    return call


def projected_shape(call: Call) -> tuple[int, int]:
    return call.topk_ids.numel(), call.w1.shape[1]


@Planned
def forward(
    tensors: tuple[Tensor, ...], given: tuple[bool, ...], *keywords: Any
) -> Callable[..., Forward]:
    options, keep = Options(*keywords[:-1]), keywords[-1]
    example = _example(tensors, given, options)
    x = example.hidden_states
    new_out = empty(tuple(x.shape), x.dtype, x.device)
    new_projected = empty(projected_shape(example), x.dtype, x.device) if keep else lambda: None
    if x.is_meta:
        return lambda *_: (new_out(), new_projected())
    if keep:
        arguments.check_differentiable(example, options)
    count = x.shape[:-1].numel()
    size = count if keep else arguments.chunk_tokens(example, options)
    plans: dict[object, Callable[..., Any]] = {}

    def quantizer(x: Tensor, scaling: str) -> Quantize:
        if scaling not in plans:
            plans[scaling] = routes.quantize(x, scaling)
        return plans[scaling]

    def run_chunk(tokens: Tokens, weights: Weights, out: Tensor, kept: Tensor | None) -> None:
        key = tokens.x.shape, aligned(tokens.x, weights.w1, weights.w2)
        if key not in plans:
            plans[key] = routes.standard(tokens, weights, keep)
        plans[key](tokens, weights, out, kept)

    def run(*given: Any) -> Forward:
        call = given[-1]
        weights = arguments.weights_of(call, options)
        tokens = arguments.tokens_of(call, options, weights.scaling, quantizer)
        out, projected = new_out(), new_projected()
        rows = out if out.dim() == 2 else out.view(tokens.x.shape)
        if count <= size:
            run_chunk(tokens, weights, rows, projected)
        else:
            for start in range(0, count, size):
                piece = tokens.piece(start, start + size)
                run_chunk(piece, weights, rows[start : start + size], None)
        return out, projected

    return run


@Planned
def backward(
    tensors: tuple[Tensor, ...],
    given: tuple[bool, ...],
    options: Options,
    wanted: tuple[bool, ...],
    overwrite: bool,
) -> Callable[..., Gradients]:
    grad, projected, *inputs = tensors
    example = _example(inputs, given, options)
    arguments.check_differentiable(example, options)
    x = example.hidden_states
    checks.float_tensors(hidden_states=x, grad=grad, projected=projected)
    for name, tensor, shape in [
        ("grad", grad, x.shape),
        ("projected", projected, projected_shape(example)),
    ]:
        checks.shape(name, tensor, shape, "as the forward pass returns it")
        checks.dtype(name, tensor, x.dtype, "like hidden_states")
    if x.is_meta:
        return lambda grad, projected, *rest: fake_gradients(rest[-1], wanted)
    plans: dict[object, Callable[..., Gradients]] = {}

    def run(grad: Tensor, projected: Tensor, *given: Any) -> Gradients:
        call = given[-1]
        weights = arguments.weights_of(call, options)
        tokens = arguments.tokens_of(call, options, "", routes.quantize)
        rows = grad if grad.dim() == 2 else grad.reshape(tokens.x.shape)
        rows = rows if rows.stride(1) == 1 else rows.contiguous()
        projected = dense_and_aligned(projected)  # A hook on saved tensors may have moved it.
        key = aligned(tokens.x), aligned(rows), aligned(weights.w1, weights.w2)
        if key not in plans:
            plans[key] = routes.backward(tokens, weights, rows, wanted, overwrite)
        found = plans[key](tokens, weights, rows, projected)
        if grad.dim() == 2:
            return found
        x, router = found.x, found.topk_weights
        return found._replace(
            x=None if x is None else x.view(grad.shape),
            topk_weights=None if router is None else router.view(call.topk_ids.shape),
        )

    return run


def fake_gradients(call: Call, wanted: Sequence[bool]) -> Gradients:
    def like(tensor: Any) -> Any:
        if tensor is call.w1 or tensor is call.w2:
            return tensor.new_empty_strided(tensor.shape, gradient_strides(tensor))
        return tensor.new_empty(tensor.shape)

    pairs = zip(DIFFERENTIABLE, wanted, strict=True)
    return Gradients(*[like(call[i]) if flag else None for i, flag in pairs])
