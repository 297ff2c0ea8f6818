"""Launching kernels that reach their tensors through TMA descriptors (sm_90 and later)."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .device import Device
from .gluon import TensorDescriptor, gl
from .launcher import Launch

Describe = Callable[[Tensor], Any]

_ELEMENTS = {torch.float16: gl.float16, torch.bfloat16: gl.bfloat16}
_thread = threading.local()


def matrix(
    dtype: torch.dtype, shape: tuple[int, int], row_stride: int, block: tuple[int, int]
) -> Describe:
    """Return a function that describes such a matrix, starting at a tensor's first element."""
    layout = gl.NVMMASharedLayout.get_default_for(list(block), _ELEMENTS[dtype])
    nowhere = torch.empty(0, dtype=dtype, device="meta")
    fields = vars(TensorDescriptor(nowhere, list(shape), [row_stride, 1], list(block), layout))

    def describe(tensor: Tensor) -> Any:
        # The constructor's checks, which the fields have passed, cost more than a launch.
        descriptor = object.__new__(TensorDescriptor)
        vars(descriptor).update(fields, base=tensor)
        return descriptor

    return describe


class DescribedLaunch(Launch):
    """A launch whose tensors become descriptors. They must be aligned to 16 bytes."""

    def __init__(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        device: Device,
        matrices: Sequence[Describe],
        **arguments: Any,
    ) -> None:
        super().__init__(kernel, grid, device, **arguments)
        self._matrices = matrices

    def run(self, *tensors: Tensor | None) -> None:
        if not hasattr(_thread, "has_context"):
            # The driver encodes a descriptor only in a context, which a new thread has yet to bind.
            torch.cuda.set_device(torch.cuda.current_device())
            _thread.has_context = True
        descriptors = [
            None if tensor is None else describe(tensor)
            for describe, tensor in zip(self._matrices, tensors, strict=True)
        ]
        self._launch(descriptors, descriptors, aligned=True)
