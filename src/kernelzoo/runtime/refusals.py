"""Where an op has no backward pass, asking for one is an error, and never a silent zero."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .dispatch import NAMESPACE
from .op_routes import records_gradient

FP8_REFUSAL = (
    "kernelzoo's ops are forward only with FP8 weights, and a gradient was asked for. To train, or "
    "to pass a gradient through this layer, use bf16 or fp16 weights. With a patched FP8 model, "
    "call model.train() first, and use kz.patch for its experts rather than register_experts"
)


def forward_only(op: Callable[..., Tensor], tensors: Sequence[Any], *options: Any) -> Tensor:
    """Call an op that has FP8 weights, whose result refuses any gradient that is recorded."""
    if not records_gradient(*tensors):
        return op(*tensors, *options)
    with torch.no_grad():
        out = op(*tensors, *options)
    return refuse_gradients(out, tensors, FP8_REFUSAL)


def refuse_gradients(out: Tensor, tensors: Sequence[Any], message: str) -> Tensor:
    """The error waits for `backward`, since a model's weights require grad in inference too.

    Compiled code always has FP8's message.
    """
    wanted = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
    result: Tensor = _Refusal.apply(message, out, *wanted)  # type: ignore[no-untyped-call]
    return result


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, out: Tensor, *inputs: Tensor) -> Tensor:
        ctx.message, ctx.forms = message, [(tensor.shape, tensor.dtype) for tensor in inputs]
        return out.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not is_compiling():
            raise NotImplementedError(ctx.message)
        return None, None, *[_refuse(grad).to(dtype).expand(shape) for shape, dtype in ctx.forms]


# An op, because `torch.compile` traces a backward pass that may never run. Exported programs
# hold its name, so it serves the other FP8 ops under that too.
@torch.library.custom_op(f"{NAMESPACE}::fused_moe_backward", mutates_args=())
def _refuse(grad: Tensor) -> Tensor:
    raise NotImplementedError(FP8_REFUSAL)


@_refuse.register_fake
def _(grad: Tensor) -> Tensor:
    return grad.new_empty(())
