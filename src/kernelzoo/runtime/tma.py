"""Launching kernels that reach their tensors through TMA descriptors (sm_90 and later)."""

import threading
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

import torch

from .device import Device
from .dispatch import current_device, current_stream
from .gluon import TensorDescriptor, gl
from .launcher import Launch, Pick, recordings
from .triton_internals import Encode

Describe = Callable[[Any], Any]

_ELEMENTS = {
    torch.float16: gl.float16,
    torch.bfloat16: gl.bfloat16,
    torch.float8_e4m3fn: gl.float8e4nv,
}
# Room for the weights and buffers of a few hundred layers, at several token counts.
_MOST_ENCODINGS = 8192
_thread = threading.local()


@cache
def _layout(dtype: torch.dtype, block: tuple[int, ...]) -> tuple[Any, torch.Tensor]:
    """Also return an empty tensor to describe. Each new token count asks for these again."""
    layout = gl.NVMMASharedLayout.get_default_for(list(block), _ELEMENTS[dtype])
    return layout, torch.empty(0, dtype=dtype, device="meta")


def matrix(
    dtype: torch.dtype, shape: tuple[int, int], row_stride: int, block: tuple[int, int]
) -> Describe:
    return strided(dtype, shape, (row_stride, 1), block)


# Launches for different token counts then share their weights' encodings.
@lru_cache(_MOST_ENCODINGS)
def strided(
    dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...], block: tuple[int, ...]
) -> Describe:
    """Return a function that describes such an array, starting at a tensor's first element."""
    layout, nowhere = _layout(dtype, block)
    fields = vars(TensorDescriptor(nowhere, list(shape), list(strides), list(block), layout))

    def describe(tensor: Any) -> Any:
        if not hasattr(_thread, "has_context"):
            # The driver encodes a descriptor only in a context, which a new thread has yet to bind.
            torch.cuda.set_device(torch.cuda.current_device())
            _thread.has_context = True
        # The constructor's checks, which the fields have passed, cost more than a launch.
        descriptor = object.__new__(TensorDescriptor)
        vars(descriptor).update(fields, base=tensor)
        return descriptor

    return describe


@lru_cache(_MOST_ENCODINGS)
def _encoded(encode: Encode, describe: Describe, address: int) -> Sequence[object]:
    """An encoding holds only an address and a geometry, so it outlasts the tensor it was for."""
    return encode(describe(SimpleNamespace(data_ptr=lambda: address)))


@lru_cache(_MOST_ENCODINGS)
def _all_encoded(launch: "TmaLaunch", *addresses: int) -> tuple[object, ...]:
    """A model's steps get the same addresses from torch's allocator again and again."""
    assert launch._direct
    each = zip(launch._direct.encoders, launch._matrices, addresses, strict=False)
    return tuple([item for arguments in each for item in _encoded(*arguments)])


class TmaLaunch(Launch):
    """A launch whose first tensors become descriptors. All must be aligned to 16 bytes."""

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

    def run(self, *tensors: Any) -> None:
        direct, index = self._direct, self._index
        if direct and current_device() == index and not recordings:
            leading = self._encoded_arguments([0 if t is None else t.data_ptr() for t in tensors])
            direct.function(current_stream(index), *direct.fixed, *leading, *self._others)
        else:
            self._launch_slowly(tensors, aligned=True)

    def _encoded_arguments(self, leading: Sequence[Any]) -> tuple[object, ...]:
        count = len(self._matrices)
        return *_all_encoded(self, *leading[:count]), *leading[count:]

    def _encoding(self, pick: Pick) -> Pick:
        return lambda arguments: self._encoded_arguments(pick(arguments))

    def _launch_publicly(self, leading: Sequence[object], aligned: bool) -> None:
        described = [describe(t) for describe, t in zip(self._matrices, leading, strict=False)]
        super()._launch_publicly([*described, *leading[len(described) :]], aligned)
