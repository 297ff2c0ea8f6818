"""The call behind `time_*`: what a Python caller waits for one result."""

import torch

from ..case import Case, Draw
from .ring import Ring
from .timers import steady_cpu, synchronize


class WaitedCall:
    def __init__(self, case: Case) -> None:
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if self._device.type == "cpu":
            steady_cpu()
        self._ring = Ring(case.inputs(Draw(self._device)), 1)
        self._run = case.runner(case.ours)
        self._overwrites = bool(case.overwrites)
        self.call()  # Compiles.

    def reset(self) -> None:
        if self._overwrites:
            self._ring.restore()
            synchronize(self._device)

    def call(self) -> None:
        self._run(*self._ring.sets[0])
        synchronize(self._device)
