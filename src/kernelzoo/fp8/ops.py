"""`fp8_ffn_gated` and `fp8_ffn_residual`, with their custom op."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..runtime.device import describe
from ..runtime.dispatch import NAMESPACE, is_eager
from ..runtime.in_place import guard_writes
from ..runtime.plans import Planned
from . import launch, portable
from .arguments import BUFFERS, FP8, Block, Scales, checked_block, checked_scales

_GATED = (*Block._fields[:7], "gate")
_RESIDUAL = (*Block._fields[:7], "up_inverse_scale")
# x has been read before `out` is written, and the others are read where it is written.
_MAY_BE_OUT = (("out", "x"), ("out", "gate"), ("out", "residual"))


def fp8_ffn_gated(
    x: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_inverse_scale: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    gate: Tensor,
    residual: Tensor,
    up_alpha: float,
    down_alpha: float,
    hidden_scale: float,
    out: Tensor | None = None,
    hidden_scratch: Tensor | None = None,
) -> Tensor:
    """Run a feed-forward block on FP8 `x`, for inference, with FlashRT's contract.

        h = Q(gelu_tanh(up_alpha * x @ up_weight.T + up_bias) * down_inverse_scale / hidden_scale)
        out = (down_alpha * h @ down_weight.T + down_bias) * gate + residual

    Q saturates and rounds to float8_e4m3fn, the dtype of `x`, the weights and the scratch buffer.
    The other tensors share a dtype. Widths are multiples of 16.
    """
    return _call(
        _GATED,
        (x, up_weight, up_bias, down_inverse_scale, down_weight, down_bias, residual, gate),
        checked_scales(up_alpha, down_alpha, 1.0, hidden_scale),
        out,
        None,
        hidden_scratch,
    )


def fp8_ffn_residual(
    x: Tensor,
    up_inverse_scale: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_inverse_scale: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    residual: Tensor,
    up_alpha: float,
    down_alpha: float,
    input_scale: float,
    hidden_scale: float,
    *,
    out: Tensor | None = None,
    input_scratch: Tensor | None = None,
    hidden_scratch: Tensor | None = None,
) -> Tensor:
    """Quantise `x` and run a feed-forward block on it, for inference, with FlashRT's contract.

        q = Q(x * up_inverse_scale / input_scale)
        h = Q(gelu_tanh(up_alpha * q @ up_weight.T + up_bias) * down_inverse_scale / hidden_scale)
        out = down_alpha * h @ down_weight.T + down_bias + residual

    Q saturates and rounds to float8_e4m3fn, the dtype of the weights and the scratch buffers.
    The other tensors share a dtype. Widths are multiples of 16.
    """
    shared = (x, up_weight, up_bias, down_inverse_scale, down_weight, down_bias, residual)
    return _call(
        _RESIDUAL,
        (*shared, up_inverse_scale),
        checked_scales(up_alpha, down_alpha, input_scale, hidden_scale),
        out,
        input_scratch,
        hidden_scratch,
    )


def _call(
    names: tuple[str, ...],
    tensors: tuple[Tensor, ...],
    scales: Scales,
    out: Tensor | None,
    input_scratch: Tensor | None,
    hidden_scratch: Tensor | None,
) -> Tensor:
    if out is not None:
        names, tensors = ("out", *names), (out, *tensors)
    if input_scratch is not None:
        names, tensors = ("input_scratch", *names), (input_scratch, *tensors)
    if hidden_scratch is not None:
        names, tensors = ("hidden_scratch", *names), (hidden_scratch, *tensors)
    eager = is_eager(*tensors)
    if not eager:
        block = checked_block(dict(zip(names, tensors, strict=True)))
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                name = next(n for n, t in zip(names, tensors, strict=True) if t is tensor)
                raise ValueError(
                    f"{name} requires grad, but the FP8 blocks are for inference and have no "
                    "backward; expected a call under torch.no_grad() or torch.inference_mode()"
                )
    if eager:
        return _plan.run(tensors, names, values=(scales,))
    # A compiler plans its own buffers.
    result: Tensor = _ffn_op(*_viewed(block[:9], FP8, torch.uint8), *scales)
    return result if out is None else out.copy_(result)


@Planned
def _plan(tensors: tuple[Tensor, ...], names: tuple[str, ...]) -> Callable[..., Tensor]:
    """The buffers that were given come first. The plan takes the scales after the tensors."""
    named = dict(zip(names, tensors, strict=True))
    device = describe(checked_block(named).x.device)
    run: Callable[..., Tensor] = (
        partial(portable.block, names)
        if device is None
        else launch.block(device, named, _call_again)
    )
    written = {name: named.pop(name) for name in names if name in BUFFERS}
    if not written:
        return run
    return guard_writes(run, written=written, read=named, may_coincide=_MAY_BE_OUT)


def _call_again(block: Block, scales: Scales) -> Tensor:
    named = {name: t for name, t in reversed(block._asdict().items()) if t is not None}
    return _plan.run(tuple(named.values()), tuple(named), values=(scales,))


def _viewed(tensors: tuple[Any, ...], old: torch.dtype, new: torch.dtype) -> list[Any]:
    return [t.view(new) if t is not None and t.dtype == old else t for t in tensors]


@torch.library.custom_op(f"{NAMESPACE}::fp8_ffn", mutates_args=())
def _ffn_op(
    x: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_inverse_scale: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    residual: Tensor,
    gate: Tensor | None,
    up_inverse_scale: Tensor | None,
    up_alpha: float,
    down_alpha: float,
    input_scale: float,
    hidden_scale: float,
) -> Tensor:
    """FP8 tensors come as bytes, since `torch.library.opcheck` cannot compare float8."""
    shared = (x, up_weight, up_bias, down_inverse_scale, down_weight, down_bias, residual)
    block = Block(*_viewed((*shared, gate, up_inverse_scale), torch.uint8, FP8))
    return _call_again(block, checked_scales(up_alpha, down_alpha, input_scale, hidden_scale))


@_ffn_op.register_fake
def _(*arguments: Any) -> Tensor:
    block = Block(*arguments[:9])
    return block.residual.new_empty(block.out_shape)
