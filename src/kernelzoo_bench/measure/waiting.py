"""The call behind `time_*`: what a Python caller waits for one result."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch

from ..case import Case, Draw
from ..workload import Workload
from .ring import Ring
from .timers import steady_cpu, synchronize


class WaitedCall:
    def __init__(self, case: Case | Workload) -> None:
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if self._device.type == "cpu":
            steady_cpu()
        self._restore: Callable[[], None] | None = None
        self._set_up = ExitStack()
        if isinstance(case, Workload):
            self._run = self._set_up.enter_context(case.ours(case.build(Draw(self._device))))
        else:
            ring = Ring(case.inputs(Draw(self._device)), 1)
            self._run = partial(case.runner(case.ours), *ring.sets[0])
            self._restore = ring.restore if case.overwrites else None
        self.call()  # Compiles.

    def reset(self) -> None:
        if self._restore:
            self._restore()
            synchronize(self._device)

    def call(self) -> None:
        self._run()
        synchronize(self._device)
