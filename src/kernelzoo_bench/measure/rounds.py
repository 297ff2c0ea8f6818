"""Which timers a case's implementations get, and for how many rounds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import torch

from ..case import Case, Outputs
from ..schema.effort import Effort
from ..schema.records import EAGER, OURS, Timing
from ..stats.spread import log_spread
from . import timers
from .rotating_buffers import RotatingBuffers
from .sizes import is_small
from .timers import Samples

_HOST_ROUNDS = _LONE_ROUNDS = 11
# In stored runs whose first rounds were this close, the rest moved our median by 0.6% at most.
_SETTLED_ROUNDS, _SETTLED_WITHIN = 11, 0.005
# A wall time among device times is no control, and decides no verdict.
_WAITING_ROUNDS, _WAITING_SECONDS = (3, 7), 0.2
# In a loop, a peer this many times slower than ours is far from being the fastest.
_FAR_BEHIND = 2

Runs = Mapping[str, Callable[..., object]]


@dataclass(frozen=True)
class Implementation:
    """An implementation that has given the right answer."""

    run: Callable[..., Outputs]
    graph: timers.Graph | None
    error: float
    peak_bytes: int


@dataclass(frozen=True)
class Timed:
    timings: dict[str, Timing]
    native_call_seconds: list[float]
    steady: bool
    """Whether the warm-up reached a steady state."""


def time_in_turns(
    case: Case,
    inputs: Sequence[Any],
    buffers: RotatingBuffers,
    device: torch.device,
    effort: Effort,
    implementations: Mapping[str, Implementation],
) -> Timed:
    runs = {name: own.run for name, own in implementations.items()}
    graphs = {name: own.graph for name, own in implementations.items() if own.graph}
    if graphs:
        sample = partial(timers.device_times, graphs)
    elif case.loop and device.type == "cuda":
        first = timers.loop_times(runs, buffers, device, 1, brief=runs)
        behind = [name for name in runs if first[name][0] >= _FAR_BEHIND * first[OURS][0]]
        sample = partial(timers.loop_times, runs, buffers, device, brief=[EAGER, *behind])
    else:
        sample = partial(timers.host_times, runs, buffers, device)
    steady = effort.warm_up_rounds is not None or timers.warm_up(sample)
    sample(effort.warm_up_rounds or 0)
    latency = latencies(sample, effort.rounds, may_stop=effort.tracked and bool(graphs))
    host: Samples = {}
    lone: Samples = {}
    if graphs:  # On a CPU, and in a loop, the host's time is part of the latency.
        # Those that wait come afterwards, since the GPU idles in their loops and its clocks drift.
        for name in [name for name in runs if name not in graphs]:
            latency[name] = _looped(name, runs.pop(name), buffers, device, effort)
        host = _host_costs(runs, latency, bool(case.overwrites), buffers, device, effort)
        if is_small(case, inputs):
            contenders = {name: run for name, run in runs.items() if name != EAGER}
            lone = timers.LoneGraphs(contenders, buffers).times(min(effort.rounds, _LONE_ROUNDS))
    timings = {
        name: Timing(
            short(latency[name]),
            short(host.get(name, [])),
            own.peak_bytes,
            own.error,
            looped=bool(graphs) and name not in graphs,
            lone_seconds=short(lone.get(name, [])),
        )
        for name, own in implementations.items()
    }
    return Timed(timings, short(host.get(timers.NATIVE, [])), steady)


def latencies(sample: Callable[[int], Samples], rounds: int, may_stop: bool) -> Samples:
    """If it `may_stop`, it does so half way where every implementation's samples agree."""
    if not may_stop or rounds <= _SETTLED_ROUNDS:
        return sample(rounds)
    first = sample(_SETTLED_ROUNDS)
    if all(log_spread(own) < _SETTLED_WITHIN for own in first.values()):
        return first
    return {name: first[name] + own for name, own in sample(rounds - _SETTLED_ROUNDS).items()}


def _looped(
    name: str,
    run: Callable[..., object],
    buffers: RotatingBuffers,
    device: torch.device,
    effort: Effort,
) -> list[float]:
    least, most = (min(effort.rounds, rounds) for rounds in _WAITING_ROUNDS)
    samples: list[float] = []
    while len(samples) < (most if sum(samples) < _WAITING_SECONDS else least):
        samples += timers.loop_times({name: run}, buffers, device, 1, brief=[EAGER])[name]
    return samples


def _host_costs(
    runs: Runs,
    latency: Samples,
    overwrites: bool,
    buffers: RotatingBuffers,
    device: torch.device,
    effort: Effort,
) -> Samples:
    """The peers have rounds of their own, so that ours is timed alike with and without them."""
    total, step = torch.ones(2, 4096, device=device)
    tracked = {name: runs[name] for name in (OURS, EAGER) if name in runs}
    peers = {name: run for name, run in runs.items() if name not in tracked}
    tracked[timers.NATIVE] = lambda *inputs: total.add_(step)
    timer = partial(
        timers.host_times,
        buffers=buffers,
        device=device,
        rounds=min(effort.rounds, _HOST_ROUNDS),
        brief={name: median(latency[name]) for name in runs if name != OURS},
    )
    buffers.restore()
    # A peer may overwrite inputs that the case leaves alone.
    return timer(tracked, restoring=overwrites) | (timer(peers) if peers else {})


def short(samples: list[float]) -> list[float]:
    """Five digits are more than any timer here resolves, and keep the stored history small."""
    return [float(f"{sample:.5g}") for sample in samples]
