"""`rope`, with its checks, custom op and autograd."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..runtime import checks, dispatch
from ..runtime.device import describe
from ..runtime.dispatch import NAMESPACE, eager_apply, is_eager
from ..runtime.plans import Planned
from . import launch, portable

Pair = tuple[Tensor, Tensor]


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    """Rotate queries and keys as Llama does, pairing each half of a head with the other.

    q and k are [batch, heads, positions, width], and may differ in heads. cos and sin are
    [batch or 1, positions, width]. Each result has the dtype that its product with cos would.
    """
    eager = is_eager(q, k, cos, sin)
    if not eager:
        _check(q, k, cos, sin)
    recording = torch.is_grad_enabled()
    if recording and (cos.requires_grad or sin.requires_grad):
        raise ValueError("cos or sin requires grad; expected constant tables (detach them)")
    dtypes = torch.promote_types(q.dtype, cos.dtype), torch.promote_types(k.dtype, cos.dtype)
    result: Pair
    if not eager:
        result = _op(q, k, cos, sin, *dtypes, False)
    elif recording and (q.requires_grad or k.requires_grad):
        result = _apply(q, k, cos, sin, *dtypes, False)
    else:
        result = _rotate.run((q, k, cos, sin), *dtypes, False)
    return result


def _check(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
    checks.float_tensors(q=q, k=k, cos=cos, sin=sin)
    for name, tensor in (("q", q), ("k", k)):
        if tensor.dim() != 4 or tensor.shape[3] % 2:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; expected [batch, heads, positions, width] "
                "with an even width"
            )
    batch, _, positions, width = q.shape
    checks.shape("k", k, (batch, k.shape[1], positions, width), "like q but for its heads")
    tables = 1 if cos.dim() == 3 and cos.shape[0] == 1 else batch
    checks.shape("cos", cos, (tables, positions, width), "q's batch (or 1), positions and width")
    checks.shape("sin", sin, cos.shape, "like cos")
    checks.dtype("sin", sin, cos.dtype, "like cos")


def _token_major(tensor: Tensor) -> tuple[int, ...]:
    """The strides of a projection's output, which attention and the next product take as is."""
    _, heads, positions, width = tensor.shape
    return positions * heads * width, width, heads * width, 1


@Planned
def _rotate(
    tensors: tuple[Tensor, ...], q_dtype: torch.dtype, k_dtype: torch.dtype, backward: bool
) -> Callable[..., Pair]:
    _check(*tensors)
    device = describe(tensors[0].device)
    fill = (
        launch.rotate(device, tensors, backward)
        if device
        else partial(portable.rotate, backward=backward)
    )
    new_q, new_k = (
        dispatch.empty(tuple(t.shape), dtype, t.device, _token_major(t))
        for t, dtype in zip(tensors, (q_dtype, k_dtype), strict=False)
    )

    def run(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Pair:
        q_out, k_out = new_q(), new_k()
        fill(q, k, cos, sin, q_out, k_out)
        return q_out, k_out

    return run


def _save(ctx: Any, inputs: tuple[Any, ...], output: object = None) -> None:
    q, k, cos, sin, _, _, backward = inputs
    ctx.save_for_backward(cos, sin)
    ctx.options = (q.dtype, k.dtype, not backward)


def _gradients(ctx: Any, grad_q: Tensor, grad_k: Tensor) -> tuple[Tensor | None, ...]:
    tensors = (grad_q, grad_k, *ctx.saved_tensors)
    if is_eager(*tensors) and not torch.is_grad_enabled():
        return *_rotate.run(tensors, *ctx.options), None, None, None, None, None
    return *_op(*tensors, *ctx.options), None, None, None, None, None


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Pair:
        _save(ctx, inputs)
        return _rotate.run(inputs[:4], *inputs[4:])

    backward = staticmethod(_gradients)


_apply = eager_apply(_Rope)


@torch.library.custom_op(f"{NAMESPACE}::rope", mutates_args=())
def _op(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_dtype: torch.dtype,
    k_dtype: torch.dtype,
    backward: bool,
) -> tuple[Tensor, Tensor]:
    return _rotate.run((q, k, cos, sin), q_dtype, k_dtype, backward)


@_op.register_fake
def _(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *options: Any) -> tuple[Tensor, ...]:
    return tuple(
        t.new_empty_strided(t.shape, _token_major(t), dtype=dtype)
        for t, dtype in zip((q, k), options, strict=False)
    )


_op.register_autograd(_gradients, setup_context=_save)
