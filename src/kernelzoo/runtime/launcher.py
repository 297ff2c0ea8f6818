"""A kernel launch with everything but its tensors decided in advance."""

from collections.abc import Sequence
from math import gcd
from typing import Any

import torch

from .device import Device
from .dispatch import current_device, current_stream
from .triton_internals import DirectLaunch, direct_launch


class Launch:
    """A Triton kernel bound to a grid, a device and all of its non-pointer arguments.

    The kernel lists its pointers first. Calls pass those alone, with the same dtypes (or None)
    each time; a plan guarantees that. Trailing pointers that are always None can be bound too.
    Floats that change between calls come right after the pointers, and are passed as `numbers`.

    A kernel with an `OVERLAP` parameter is launched to overlap the kernel before it where the
    device can, and must call `await_inputs` before it touches memory.
    """

    def __init__(
        self, kernel: Any, grid: tuple[int, ...], device: Device, *, warps: int, **arguments: object
    ) -> None:
        self._options: dict[str, object] = {"num_warps": warps}
        if "OVERLAP" in kernel.arg_names:
            arguments["OVERLAP"] = self._options["launch_pdl"] = device.dependent_launch
        self._kernel = kernel
        x, y, z = (*grid, 1, 1)[:3]
        self._grid = (x, y, z)
        self._index = -1 if device.index is None else device.index
        self._others = tuple(arguments[name] for name in kernel.arg_names[-len(arguments) :])
        self._direct: DirectLaunch | None = None

    def run(self, *tensors: torch.Tensor | None, numbers: tuple[float, ...] = ()) -> None:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        # Triton compiles a separate binary for each pattern of 16-byte alignment. Only the fully
        # aligned one is worth keeping at hand.
        aligned = gcd(16, *addresses) == 16
        if aligned and (direct := self._direct_route()):
            self._launch_directly(direct, (*addresses, *numbers))
        else:
            self._launch_publicly(tensors + numbers, aligned)

    def _direct_route(self) -> DirectLaunch | None:
        return self._direct if self._direct and current_device() == self._index else None

    def _launch_directly(self, direct: DirectLaunch, leading: Sequence[object]) -> None:
        direct.function(current_stream(self._index), *direct.fixed, *leading, *self._others)

    def _launch_publicly(self, leading: Sequence[object], aligned: bool) -> None:
        with torch.cuda.device(self._index):  # Does nothing for the interpreter's -1.
            compiled = self._kernel[self._grid](*leading, *self._others, **self._options)
        if aligned and self._index >= 0 and compiled is not None and not self._direct:
            self._direct = direct_launch(compiled, self._grid)
