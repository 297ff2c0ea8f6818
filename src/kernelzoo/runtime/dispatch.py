"""When a call may bypass torch's dispatcher. All use of torch's private names is here.

Every op is a registered custom op, which is what `torch.compile`, `torch.export` and dispatch
modes need to see. The dispatcher costs several times a kernel launch, so plain eager calls
skip it and run the same plan directly.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards
from torch.compiler import is_compiling

_PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
_dispatch_modes = torch._C._len_torch_dispatch_stack
_functorch_active = torch._C._are_functorch_transforms_active
_jit_tracing = torch._C._is_tracing

mark_written: Callable[[tuple[torch.Tensor, ...]], None] = torch._C._increment_version
"""Tell autograd that a kernel wrote these tensors, so that it rejects stale saved copies."""

# A CPU build of torch has neither of the two fast functions.
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream
)


def is_eager(*tensors: object) -> bool:
    """Whether these are ordinary tensors and nothing is tracing or intercepting the call."""
    return (
        not is_compiling()
        and _PLAIN_TYPES.issuperset(map(type, tensors))
        and not (_dispatch_modes() or _functorch_active() or _jit_tracing())
    )


def matcher(tensors: tuple[torch.Tensor, ...]) -> Callable[..., bool] | None:
    """Return a fast test for tensors with these shapes, strides, dtypes and devices.

    It errs only towards no: for example under another autocast state, or for a tensor given twice.
    """
    sizes: Any = [list(tensor.shape) for tensor in tensors]
    strides: Any = [list(tensor.stride()) for tensor in tensors]
    matches = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    return matches if matches(*tensors) else None


def eager_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` without its Python wrapper, which only serves `torch.func`."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply
