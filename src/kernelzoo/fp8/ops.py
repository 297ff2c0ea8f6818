"""`fp8_ffn_gated` and `fp8_ffn_residual`, with their custom op."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.device import describe
from ..runtime.dispatch import any_requires_grad
from ..runtime.in_place import guard_writes
from ..runtime.op_routes import inference_op, records_gradient
from ..runtime.plans import Planned
from . import launch, portable, sharding
from .arguments import BUFFERS, Block, Scales, checked_block, checked_scales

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
    if gate is None:  # To the custom op that would mean the other block.
        checks.are_tensors(gate=gate)
    result: Tensor = _ffn(
        x,
        up_weight,
        up_bias,
        down_inverse_scale,
        down_weight,
        down_bias,
        residual,
        gate,
        None,
        up_alpha,
        down_alpha,
        1.0,
        hidden_scale,
        out=out,
        hidden_scratch=hidden_scratch,
    )
    return result if out is None or out is result else out.copy_(result)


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
    if up_inverse_scale is None:
        checks.are_tensors(up_inverse_scale=up_inverse_scale)
    result: Tensor = _ffn(
        x,
        up_weight,
        up_bias,
        down_inverse_scale,
        down_weight,
        down_bias,
        residual,
        None,
        up_inverse_scale,
        up_alpha,
        down_alpha,
        input_scale,
        hidden_scale,
        out=out,
        input_scratch=input_scratch,
        hidden_scratch=hidden_scratch,
    )
    return result if out is None or out is result else out.copy_(result)


def _check(*arguments: Any, **buffers: Tensor | None) -> None:
    checked_scales(*arguments[9:])
    given = dict(zip(Block._fields, arguments[:9], strict=False)) | buffers
    named = {n: t for n, t in given.items() if t is not None or n not in Block._field_defaults}
    checked_block(named)
    for name, tensor in named.items():
        if records_gradient(tensor):
            raise ValueError(
                f"{name} requires grad, but the FP8 blocks are for inference and have no "
                "backward; expected a call under torch.no_grad() or torch.inference_mode()"
            )


def _fake(*arguments: Any) -> Tensor:
    block = Block(*arguments[:9])
    return block.residual.new_empty(block.out_shape)


@inference_op(
    "fp8_ffn(Tensor x, Tensor up_weight, Tensor up_bias, Tensor down_inverse_scale,"
    " Tensor down_weight, Tensor down_bias, Tensor residual, Tensor? gate,"
    " Tensor? up_inverse_scale, float up_alpha, float down_alpha, float input_scale,"
    " float hidden_scale) -> Tensor",
    check=_check,
    fake=_fake,
    sharded=sharding.ffn,
    fp8_as_bytes=True,
)
def _ffn(
    *arguments: Any,
    out: Tensor | None = None,
    input_scratch: Tensor | None = None,
    hidden_scratch: Tensor | None = None,
) -> Tensor:
    """The custom op gets no buffers, since a compiler plans its own."""
    names: tuple[str, ...]
    if arguments[8] is None:
        names, tensors = _GATED, arguments[:8]
    elif arguments[7] is None:
        names, tensors = _RESIDUAL, (*arguments[:7], arguments[8])
    else:
        raise ValueError("gate and up_inverse_scale are both given; expected one of them")
    if out is not None:
        names, tensors = ("out", *names), (out, *tensors)
    if input_scratch is not None:
        names, tensors = ("input_scratch", *names), (input_scratch, *tensors)
    if hidden_scratch is not None:
        names, tensors = ("hidden_scratch", *names), (hidden_scratch, *tensors)
    if torch.is_grad_enabled() and any_requires_grad(*tensors):
        _check(*arguments, out=out, input_scratch=input_scratch, hidden_scratch=hidden_scratch)
    return _plan.run(tensors, names, values=(checked_scales(*arguments[9:]),))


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
