"""`rope`, with its checks, custom op and autograd."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..runtime import checks, dispatch
from ..runtime.device import describe
from ..runtime.op_routes import differentiable_op
from ..runtime.plans import Planned
from . import launch, portable, sharding

Pair = tuple[Tensor, Tensor]


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    """Rotate queries and keys as Llama does, pairing each half of a head with the other.

    q and k are [batch, heads, positions, width], and may differ in heads. cos and sin are
    [batch or 1, positions, width]. Each result has its input's dtype, promoted with that of cos.
    Narrower tables rotate only the first columns of each head, and the others pass through.
    """
    try:
        trains_tables = cos.requires_grad or sin.requires_grad
        q_dtype = torch.promote_types(q.dtype, cos.dtype)
        k_dtype = torch.promote_types(k.dtype, cos.dtype)
    except (AttributeError, TypeError):
        _check(q, k, cos, sin)  # Names the argument that is no tensor.
        raise
    if trains_tables and torch.is_grad_enabled():
        raise ValueError("cos or sin requires grad; expected constant tables (detach them)")
    result: Pair = _rope(q, k, cos, sin, q_dtype, k_dtype, False)
    return result


def rope_unpromoted(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    """`rope` for constant tables, with each result in its input's dtype."""
    result: Pair = _rope(q, k, cos, sin, q.dtype, k.dtype, False)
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
    partial_width = cos.dim() == 3 and 0 < cos.shape[2] < width and cos.shape[2] % 2 == 0
    checks.shape(
        "cos",
        cos,
        (tables, positions, cos.shape[2] if partial_width else width),
        "q's batch (or 1), positions and width (or a smaller even width)",
    )
    checks.shape("sin", sin, cos.shape, "like cos")
    checks.dtype("sin", sin, cos.dtype, "like cos")


def _token_major(tensor: Tensor) -> tuple[int, ...]:
    """The strides of a projection's output, which attention and the next GEMM take as is."""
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


def _fake(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *options: Any) -> tuple[Tensor, ...]:
    return tuple(
        t.new_empty_strided(t.shape, _token_major(t), dtype=dtype)
        for t, dtype in zip((q, k), options, strict=False)
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Pair) -> None:
    q, k, cos, sin, _, _, backward = inputs
    ctx.save_for_backward(cos, sin)
    ctx.options = (q.dtype, k.dtype, not backward)


def _gradients(ctx: Any, grad_q: Tensor, grad_k: Tensor) -> Pair:
    """The backward pass is the same op, rotating the other way."""
    grads: Pair = _rope(grad_q, grad_k, *ctx.saved_tensors, *ctx.options)
    return grads


@differentiable_op(
    "rope(Tensor q, Tensor k, Tensor cos, Tensor sin, ScalarType q_dtype, ScalarType k_dtype,"
    " bool backward) -> (Tensor, Tensor)",
    check=lambda *arguments: _check(*arguments[:4]),
    fake=_fake,
    save=_save,
    backward=_gradients,
    sharded=sharding.rope,
)
def _rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_dtype: torch.dtype,
    k_dtype: torch.dtype,
    backward: bool,
) -> Pair:
    return _rotate.run((q, k, cos, sin), q_dtype, k_dtype, backward)
