"""The call behind `time_*`: what a Python caller waits for one result."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from timeit import Timer

import torch

from ..case import Case, Draw
from ..workload import Workload
from .rotating_buffers import RotatingBuffers
from .timers import steady_cpu, synchronize

REPEAT = (10, 100, 0.1)
"""As asv has it: the least and the most samples, and the seconds after which the least will do."""
_WARM_UP_SECONDS = 0.02  # The case has just been timed, so the card is warm.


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
            buffers = RotatingBuffers(case.inputs(Draw(self._device)), 1)
            self._run = partial(case.runner(case.ours), *buffers.sets[0])
            self._restore = buffers.restore if case.overwrites else None
        self.call()  # Compiles.

    def reset(self) -> None:
        if self._restore:
            self._restore()
            synchronize(self._device)

    def call(self) -> None:
        self._run()
        synchronize(self._device)

    def close(self) -> None:
        self._set_up.close()


def waited_samples(case: Case | Workload) -> list[float]:
    """Sample as asv would, without the seconds that its process takes to start CUDA."""
    least, most, seconds = REPEAT
    samples: list[float] = []
    with closing(WaitedCall(case)) as waited:
        timer = Timer(waited.call, waited.reset)
        warm = time.perf_counter() + _WARM_UP_SECONDS
        while time.perf_counter() < warm:
            timer.timeit(1)
        while len(samples) < (most if time.perf_counter() < warm + seconds else least):
            samples.append(timer.timeit(1))
    return samples
