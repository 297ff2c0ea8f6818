"""One implementation of a case, set up once and then timed a little at a time."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from statistics import fmean

import torch

from ..case import Case, Draw
from ..schema.pairs import Reading
from ..schema.records import EAGER
from ..workload import Workload
from . import timers
from .harness import buffers_for
from .rotating_buffers import RotatingBuffers
from .sizes import is_small, traffic

_REPLAYS = 2
# Keeps a replay of GEMMs to about 2 ms, where its bytes alone would allow 15.
_FLOPS_PER_BYTE = 700


class Sampler:
    """Ours, or the eager baseline. The timers are those of `harness.measure`."""

    def __init__(
        self,
        case: Case | Workload,
        device: torch.device,
        baseline: bool = False,
        lone: bool = False,
    ) -> None:
        self.device = device
        self.graph: timers.Graph | None = None
        self.calls = 1
        """How many a replay of the graph makes."""
        self._set_up = ExitStack()
        self._lone: timers.LoneGraphs | None = None
        function = case.reference if baseline else case.ours
        assert function
        if isinstance(case, Workload):
            self.call = self._set_up.enter_context(function(case.build(Draw(device))))
            self.read: Callable[[], Reading] = self._step
        else:
            self._run = case.runner(function)
            self._buffers = _buffers(case, device)
            self.call = partial(self._run, *self._buffers.sets[0])
            self.read = self._loop
        for _ in range(2):  # The first call compiles, and the second takes the route of the rest.
            self.call()
        waits = isinstance(case, Workload) or case.loop or (baseline and EAGER in case.waiting)
        if device.type == "cuda" and not waits:
            self.graph, self.calls = timers.Graph(self._run, self._buffers), len(self._buffers.sets)
            self.read = partial(self._replays, self.graph)
            if lone and isinstance(case, Case) and is_small(case, self._buffers.sets[0]):
                self._lone = timers.LoneGraphs({"": self._run}, self._buffers)
        self.read()  # Uploads the graph, and warms what only a reading runs.

    def close(self) -> None:
        self._set_up.close()

    def _replays(self, graph: timers.Graph) -> Reading:
        # The first starts on an idle GPU, which may also have to switch from another process.
        latency = fmean(timers.device_times({"": graph}, 1 + _REPLAYS)[""][1:])
        lone = self._lone.times(1)[""][0] if self._lone else None
        return Reading(latency, self._once(timers.host_times), lone_seconds=lone)

    def _loop(self) -> Reading:
        on_gpu = self.device.type == "cuda"
        return Reading(self._once(timers.loop_times if on_gpu else timers.host_times))

    def _step(self) -> Reading:
        return Reading(timers.waited_seconds(self.call, self.device))

    def _once(self, timer: Callable[..., timers.Samples]) -> float:
        return timer({"": self._run}, self._buffers, self.device, 1)[""][0]


def _buffers(case: Case, device: torch.device) -> RotatingBuffers:
    inputs = case.inputs(Draw(device))
    moved = max(traffic(case, inputs), case.flops // _FLOPS_PER_BYTE)
    buffers = buffers_for(replace(case, bytes_moved=moved), inputs, device)
    if not case.overwrites:
        buffers.stop_restoring()
    return buffers
