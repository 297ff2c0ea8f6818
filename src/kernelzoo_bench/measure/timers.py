"""Timers. Each takes several implementations and interleaves them, round by round."""

import ctypes
import gc
import math
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import cache, partial
from statistics import median
from typing import TypeVar

import torch

from ..case import Outputs
from .rotating_buffers import RotatingBuffers

Samples = dict[str, list[float]]
Timed = TypeVar("Timed")

NATIVE = "Tensor.add_"

_RESOLUTION_SECONDS = 1e-9
_WARM_UP_SECONDS = (0.1, 2.0)  # At least, and at most.
_STEADY_WITHIN = 0.01
# Few enough that the launch queue never fills and makes the host wait for the GPU.
_HOST_CALLS = 64
_BRIEF_CALLS, _BRIEF_SECONDS = 8, 0.002
# The next sample has to wait for the device to finish this one's calls.
_BRIEF_DEVICE_CALLS, _BRIEF_DEVICE_SECONDS = 2, 0.01
_LOOP_SECONDS = 0.02
_LONE_CALLS = 64
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.


def steady_cpu() -> None:
    """Take thread pools and page faults, which vary between processes, out of CPU timings."""
    torch.set_num_threads(1)
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class Graph:
    """One call on each of the rotating buffers' input sets, captured in a CUDA graph."""

    def __init__(
        self, run: Callable[..., Outputs], buffers: RotatingBuffers, most_calls: int | None = None
    ) -> None:
        self._buffers = buffers
        self._graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # A capture can neither use nor free cached memory.
        self._graph.capture_begin()
        try:
            # Holding every result gives each call fresh output buffers. A reused one would stay
            # in L2 and flatter this implementation against an in-place one.
            self._outputs = [run(*inputs) for inputs in buffers.sets[:most_calls]]
        finally:
            self._graph.capture_end()

    def replayed_outputs(self) -> list[Outputs]:
        """Return the first and last call's results, as written by a replay and by nothing else."""
        ends = [self._outputs[0], self._outputs[-1]]
        for output in (tensor for outputs in ends for tensor in outputs):
            output.detach().fill_(math.nan if output.is_floating_point() else 1)
        self._buffers.restore()
        self._graph.replay()
        return ends

    def cool(self) -> None:
        """Give the next replay fresh inputs and a cold L2."""
        self._buffers.restore()
        # Small cases touch less than L2 holds however many copies they have. A copy evicts them,
        # and leaves the mix of clean and dirty lines that a running model does.
        source, target = _flush_buffers()
        target.copy_(source)

    def replay(self) -> None:
        self._graph.replay()

    def enqueue(self) -> Callable[[], float]:
        """Queue a cold replay. The result reads its seconds per call."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self.cool()
        start.record()
        self._graph.replay()
        end.record()
        return lambda: start.elapsed_time(end) / 1e3 / len(self._outputs)


def device_times(graphs: Mapping[str, Graph], rounds: int) -> Samples:
    # All rounds are queued before any is read, so the GPU never waits for the host.
    queued = [(name, graph.enqueue()) for name, graph in in_turn(graphs, rounds)]
    torch.cuda.synchronize()
    return {name: [read() for owner, read in queued if owner == name] for name in graphs}


class LoneGraphs:
    """Calls as a model makes them: each behind an ordinary kernel, which it cannot overlap."""

    def __init__(
        self, runs: Mapping[str, Callable[..., Outputs]], buffers: RotatingBuffers
    ) -> None:
        self._operands = total, step = torch.ones(2, 4096, device="cuda").unbind()
        total.add_(step)

        def behind(run: Callable[..., Outputs], *inputs: object) -> Outputs:
            total.add_(step)
            return run(*inputs)

        self._graphs = {
            name: Graph(partial(behind, run), buffers, _LONE_CALLS)
            for name, run in {**runs, NATIVE: lambda *inputs: ()}.items()
        }

    def times(self, rounds: int) -> Samples:
        """Return what each call adds to the ordinary kernel's time, after a round of warm-up."""
        samples = device_times(self._graphs, 1 + rounds)
        alone = median(samples.pop(NATIVE)[1:])
        return {
            name: [max(seconds - alone, _RESOLUTION_SECONDS) for seconds in own[1:]]
            for name, own in samples.items()
        }


def host_times(
    runs: Mapping[str, Callable[..., object]],
    buffers: RotatingBuffers,
    device: torch.device,
    rounds: int,
    brief: Mapping[str, float] | None = None,
    restoring: bool = True,
) -> Samples:
    """Time back-to-back calls from Python. On a GPU that is the cost of issuing them.

    Those in `brief`, which has their device times, make only as many calls as fill a short sample.
    """
    samples: Samples = {name: [] for name in runs}
    restore = buffers.restore if restoring else lambda: None
    gc.disable()
    try:
        for name, run in in_turn(runs, rounds):
            sets = buffers.sets[:_HOST_CALLS]
            if brief and name in brief:
                sets = sets[: max(_BRIEF_DEVICE_CALLS, int(_BRIEF_DEVICE_SECONDS / brief[name]))]
                if samples[name]:
                    sets = sets[: max(_BRIEF_CALLS, math.ceil(_BRIEF_SECONDS / samples[name][0]))]
            restore()
            run(*sets[0])  # The previous implementation has the processor's caches until now.
            restore()
            synchronize(device)
            start = time.perf_counter()
            for inputs in sets:
                run(*inputs)
            samples[name].append((time.perf_counter() - start) / len(sets))
    finally:
        gc.enable()
    synchronize(device)
    return samples


def loop_times(
    runs: Mapping[str, Callable[..., object]],
    buffers: RotatingBuffers,
    device: torch.device,
    rounds: int,
    brief: Container[str] = (),
) -> Samples:
    """Time back-to-back calls from Python, until the device has finished the last of them.

    For those in `brief`, a first call that fills a sample is the sample.
    """
    samples: Samples = {name: [] for name in runs}
    for name, run in in_turn(runs, rounds):
        buffers.restore()
        # One call takes the processor's caches back, and shows how many more will fill a sample.
        once = waited_seconds(partial(run, *buffers.sets[0]), device)
        if name in brief and once >= _LOOP_SECONDS:
            samples[name].append(once)
            continue
        sets = buffers.sets[: min(_HOST_CALLS, math.ceil(_LOOP_SECONDS / once))]
        buffers.restore()
        samples[name].append(waited_seconds(partial(_each, run, sets), device) / len(sets))
    return samples


def _each(run: Callable[..., object], sets: Sequence[Sequence[object]]) -> None:
    for inputs in sets:
        run(*inputs)


def waited_seconds(call: Callable[[], object], device: torch.device) -> float:
    """Return the time from a call on an idle device until its work is done."""
    synchronize(device)
    gc.disable()
    try:
        start = time.perf_counter()
        call()
        synchronize(device)
        return time.perf_counter() - start
    finally:
        gc.enable()


def warm_up(sample: Callable[[int], Samples]) -> bool:
    """Run until two stretches in a row agree. Return whether that happened in time."""
    start = time.perf_counter()
    previous = math.inf
    while True:
        current = sum(median(times) for times in sample(3).values())
        elapsed = time.perf_counter() - start
        steady = abs(current - previous) <= _STEADY_WITHIN * current
        if elapsed >= _WARM_UP_SECONDS[0 if steady else 1]:
            return steady
        previous = current


def steady_device_time(run: Callable[..., Outputs], buffers: RotatingBuffers) -> float:
    run(*buffers.sets[0])
    sample = partial(device_times, {"": Graph(run, buffers)})
    warm_up(sample)
    return median(sample(11)[""])


def in_turn(timed: Mapping[str, Timed], rounds: int) -> Iterator[tuple[str, Timed]]:
    """Start each round one implementation later, so that none always goes first."""
    items = list(timed.items())
    for round_ in range(rounds):
        first = round_ % len(items)
        yield from items[first:] + items[:first]


@cache
def _flush_buffers() -> tuple[torch.Tensor, ...]:
    size = torch.cuda.get_device_properties().L2_cache_size
    return torch.randint(0, 256, (2, 2 * size), dtype=torch.uint8, device="cuda").unbind()
