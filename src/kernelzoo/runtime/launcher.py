"""A kernel launch with everything but its tensors decided in advance."""

from collections.abc import Callable, Hashable, Sequence
from math import gcd
from operator import itemgetter
from threading import get_ident
from typing import Any

import torch

from .device import Device
from .dispatch import current_device, current_stream
from .triton_internals import DirectLaunch, direct_launch

Pick = Callable[[Sequence[Any]], Sequence[Any]]

recordings: dict[int, list[tuple["Launch", Sequence[Any]]]] = {}
"""A thread that has a list here adds each launch to it, with the launch's leading arguments."""

_address = torch.Tensor.data_ptr


class Launch:
    """A Triton kernel bound to a grid, a device and all of its non-pointer arguments.

    The kernel lists its pointers first. A call passes only those, with the same dtypes each time,
    and None in the same places; a plan guarantees that. Trailing pointers that are always None can
    be bound too. In a `Chain`, floats that change between calls may follow the pointers.

    A kernel with a `PDL` parameter gets programmatic dependent launch where the GPU has it, and
    must call `gdc_wait` before it touches memory.
    """

    def __init__(
        self, kernel: Any, grid: tuple[int, ...], device: Device, *, warps: int, **arguments: object
    ) -> None:
        # Triton 3.10 no longer contracts a multiply and an add into an FMA by default.
        self._options: dict[str, object] = {"num_warps": warps, "enable_fp_fusion": True}
        if "PDL" in kernel.arg_names:
            arguments["PDL"] = self._options["launch_pdl"] = device.pdl
        self._kernel = kernel
        x, y, z = (*grid, 1, 1)[:3]
        self._grid = (x, y, z)
        self._index = -1 if device.index is None else device.index
        self._others = tuple(arguments[name] for name in kernel.arg_names[-len(arguments) :])
        self._direct: DirectLaunch | None = None

    def run(self, *tensors: torch.Tensor | None) -> None:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        # Triton compiles a separate binary for each pattern of 16-byte alignment. Only the fully
        # aligned one is worth keeping at hand.
        aligned = gcd(16, *addresses) == 16
        direct, index = self._direct, self._index
        if aligned and direct and current_device() == index and not recordings:
            direct.function(current_stream(index), *direct.fixed, *addresses, *self._others)
        else:
            self._launch_slowly(tensors, aligned)

    def _encoding(self, pick: Pick) -> Pick:
        """From a picker of addresses to one of what the direct route takes."""
        return pick

    def _launch_slowly(self, leading: Sequence[object], aligned: bool) -> None:
        recordings.get(get_ident(), []).append((self, leading))
        self._launch_publicly(leading, aligned)

    def _launch_publicly(self, leading: Sequence[object], aligned: bool) -> None:
        with torch.cuda.device(self._index):  # Does nothing for the interpreter's -1.
            compiled = self._kernel[self._grid](*leading, *self._others, **self._options)
        if aligned and self._index >= 0 and compiled is not None and not self._direct:
            self._direct = direct_launch(compiled, self._grid)


class Chain:
    """Launches in a row that share many tensors, at less host cost than running each.

    A call's tensors and numbers have `names`. Each step names its leading arguments, and gets None
    for a name that is not among them.
    """

    def __init__(
        self, names: Sequence[Hashable], steps: Sequence[tuple[Launch, Sequence[Hashable]]]
    ) -> None:
        self._steps = [
            (launch, itemgetter(*[names.index(n) if n in names else -1 for n in wanted]))
            for launch, wanted in steps
        ]
        self._direct: list[tuple[Any, ...]] = []
        self._index = steps[0][0]._index if steps else -1

    def run(self, tensors: Sequence[torch.Tensor], numbers: Sequence[float]) -> None:
        if self.run_directly([*map(_address, tensors)], numbers):
            return
        arguments = (*tensors, *numbers, None)
        for launch, pick in self._steps:
            leading = pick(arguments)
            aligned = gcd(16, *[t.data_ptr() for t in leading if isinstance(t, torch.Tensor)]) == 16
            launch._launch_slowly(leading, aligned)
        self.bind()

    def bind(self) -> bool:
        """Return whether there is a direct route, which needs each launch to have run once."""
        direct = [
            (*s._direct[:2], s._encoding(pick), s._others) for s, pick in self._steps if s._direct
        ]
        if len(direct) == len(self._steps):
            self._direct = direct
        return bool(self._direct)

    def run_directly(self, addresses: Sequence[int], numbers: Sequence[float]) -> bool:
        """Return False, with nothing launched, where the call has to go through `run`."""
        fits = self._direct and gcd(16, *addresses) == 16 and current_device() == self._index
        if not fits or recordings:
            return False
        stream, arguments = current_stream(self._index), (*addresses, *numbers, 0)
        for function, fixed, pick, others in self._direct:
            function(stream, *fixed, *pick(arguments), *others)
        return True
