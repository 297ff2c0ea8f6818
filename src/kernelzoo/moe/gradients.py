"""The experts have no backward pass. Asking for one is an error, and never a silent zero."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.dispatch import NAMESPACE


def refuse_gradients(out: Tensor, tensors: Sequence[Any]) -> Tensor:
    """The error waits for `backward`, since a model's weights require grad in inference too."""
    wanted = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
    result: Tensor = _Refusal.apply(out, *wanted)  # type: ignore[no-untyped-call]
    return result


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        ctx.forms = [(tensor.shape, tensor.dtype) for tensor in inputs]
        return out.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[_refuse(grad).to(dtype).expand(shape) for shape, dtype in ctx.forms]


# An op, because `torch.compile` traces a backward pass that may never run.
@torch.library.custom_op(f"{NAMESPACE}::fused_moe_backward", mutates_args=())
def _refuse(grad: Tensor) -> Tensor:
    raise NotImplementedError(
        "kernelzoo's mixture of experts is forward only, and a gradient was asked for. To train, "
        "use other experts, such as another experts_implementation in transformers"
    )


@_refuse.register_fake
def _(grad: Tensor) -> Tensor:
    return grad.new_empty(())
