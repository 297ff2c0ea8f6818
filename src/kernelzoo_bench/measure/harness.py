"""Measure one case: judge every implementation, then time the right ones side by side."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from ..case import Case, Draw, Function, Outputs, Repacked, Unavailable
from ..schema.effort import Effort
from ..schema.records import EAGER, OURS, CaseId, Measurement, Timing
from ..workers.failures import summary
from . import ceilings, peer_choice, timers
from .accuracy import USUAL_SLACK, NoOracle, Oracle, WrongResult
from .memory import peak_bytes
from .rotating_buffers import RotatingBuffers, copies_for

_HOST_ROUNDS = _LONE_ROUNDS = 11
# A wall time among device times is no control, and decides no verdict.
_WAITING_ROUNDS = 7
# Eager PyTorch can be 30 times slower than ours. Its replay is cut to this many of ours, which
# leaves the card time to cool, or to these seconds, of which a graph's start is under 0.2%.
_EAGER_REPLAYS, _EAGER_SECONDS = 4, 0.004
# In a loop, a peer this many times slower than ours is far from being the fastest.
_FAR_BEHIND = 2
# About what an H200 does in 20 µs. Longer calls gain little from overlapping the kernel before.
_SMALL_BYTES, _SMALL_FLOPS = 96 << 20, 2e10
# A peer may round differently and still count. This only keeps out one that computes another thing.
PEER_SLACK = 16
# A loop holds no outputs, so it has room for more inputs. It needs them to outlast its own start.
_LOOP_DEPTH = 12
_SPARSE_DEPTH = 4
_BEYOND_L2_BYTES = 256 << 20


@dataclass(frozen=True)
class _Implementation:
    """An implementation that has given the right answer."""

    run: Callable[..., Outputs]
    graph: timers.Graph | None
    error: float
    peak_bytes: int


def measure(
    case_id: CaseId,
    case: Case,
    device: torch.device,
    *,
    effort: Effort,
    without: Mapping[str, str] | None = None,
    announce: Callable[[str], None] = lambda stage: None,
) -> Measurement:
    """Measure `case`, leaving out the peers in `without`; `announce` hears what runs next."""
    announce(EAGER)
    has_ceiling = device.type == "cuda" and (case.bytes_moved or case.flops)
    floor = ceilings.floor_seconds(case, device) if has_ceiling else None
    inputs = case.inputs(Draw(device))
    oracle = _oracle(case, inputs)
    looping = case.loop and device.type == "cuda"
    buffers = buffers_for(case, inputs, device)
    admit = partial(_admit, case, oracle, buffers, device)

    announce(OURS)
    try:
        implementations = {OURS: admit(case.ours, originals=inputs)}
    except WrongResult as error:
        timers.synchronize(device)  # A fault is the better explanation, if there was one.
        return Measurement(case_id, "wrong", str(error))
    announce(EAGER)
    if case.reference:  # A tolerance that is tighter than its own rounding is not for it.
        slack = USUAL_SLACK if case.tolerance is None else PEER_SLACK
        implementations[EAGER] = _shortened(
            admit(case.reference, slack=slack, waits=EAGER in case.waiting),
            implementations[OURS],
            buffers,
        )

    def admit_peer(name: str, function: Function) -> None:
        if isinstance(function, Repacked):  # Now, so that no timer sees it.
            for own in buffers.sets:
                function.packed(own)
        implementations[name] = admit(function, slack=PEER_SLACK, waits=name in case.waiting)

    absent = admit_peers(case.peers, admit_peer, device, without, announce, case.tuning)

    announce("the timers")
    latency, host, steady = _time(implementations, buffers, device, effort, looping)
    lone = {}
    if implementations[OURS].graph and is_small(case, inputs):
        runs = {name: e.run for name, e in implementations.items() if e.graph and name != EAGER}
        lone = timers.LoneGraphs(runs, buffers).times(min(effort.rounds, _LONE_ROUNDS))
    return Measurement(
        case_id,
        "ok",
        timings={
            name: Timing(
                short(latency[name]),
                short(host.get(name, [])),
                e.peak_bytes,
                e.error,
                looped=e.graph is None and implementations[OURS].graph is not None,
                lone_seconds=short(lone.get(name, [])),
            )
            for name, e in implementations.items()
        },
        absent_peers=absent,
        bytes_moved=case.bytes_moved,
        flops=case.flops,
        floor_seconds=floor,
        native_call_seconds=short(host.get(timers.NATIVE, [])),
        steady=steady,
        wall_clock=looping,
        tokens=case.tokens,
        caveat=case.caveat,
    )


def judge(case: Case, device: torch.device) -> tuple[float, int]:
    """Return the error and the peak bytes of ours, as `measure` would, or raise `WrongResult`."""
    inputs = case.inputs(Draw(device))
    oracle = _oracle(case, inputs)
    ours = _admit(case, oracle, RotatingBuffers(inputs, 2), device, case.ours, originals=inputs)
    return ours.error, ours.peak_bytes


def _oracle(case: Case, inputs: Sequence[Any]) -> Oracle | NoOracle:
    return (
        Oracle(case.runner(case.reference), inputs, case.tolerance)
        if case.reference
        else NoOracle()
    )


def _held_bytes(inputs: Sequence[Any]) -> int:
    return sum(value.nbytes for value in inputs if isinstance(value, Tensor))


def traffic(case: Case, inputs: Sequence[Any]) -> int:
    """A case that does not say is taken to read each input once."""
    return case.bytes_moved or _held_bytes(inputs)


def is_small(case: Case, inputs: Sequence[Any]) -> bool:
    """By its size and not by its time, so that every run of a case has the same metrics."""
    return traffic(case, inputs) <= _SMALL_BYTES and case.flops <= _SMALL_FLOPS


def buffers_for(case: Case, inputs: Sequence[Any], device: torch.device) -> RotatingBuffers:
    looping = case.loop and device.type == "cuda"
    held, moved = _held_bytes(inputs), traffic(case, inputs)
    calls = copies_for(moved // (_LOOP_DEPTH if looping else 1), device)
    if held <= moved or case.overwrites:
        return RotatingBuffers(inputs, calls)
    # A call reads only part of its inputs, as with a few experts of many, and there may be no room
    # for a copy for each. Calls then go round fewer copies, but enough to outsize L2.
    least = _BEYOND_L2_BYTES // moved
    return RotatingBuffers(
        inputs, min(calls, max(least, copies_for(held // _SPARSE_DEPTH, device))), calls
    )


def admit_peers(
    loaders: Mapping[str, Callable[[], Function]],
    admit: Callable[[str, Function], None],
    device: torch.device,
    without: Mapping[str, str] | None,
    announce: Callable[[str], None],
    tuning: Collection[str] = (),
) -> dict[str, str]:
    """Load each peer and hand it to `admit`, which may raise. Return why the others are absent."""
    absent = peer_choice.left_out(loaders, tuning) | dict(without or {})
    for name, load in loaders.items():
        if name in (OURS, EAGER):
            raise ValueError(f"a peer is named {name!r}, which is reserved; rename it")
        if name in absent:
            continue
        announce(name)
        if device.type != "cuda":
            absent[name] = "peers are measured on a GPU only"
            continue
        try:
            admit(name, load())
        except Exception as error:
            torch.cuda.synchronize()  # Raises if the peer took the CUDA context with it.
            absent[name] = str(error) if isinstance(error, Unavailable) else summary(error)
    return absent


def _admit(
    case: Case,
    oracle: Oracle | NoOracle,
    buffers: RotatingBuffers,
    device: torch.device,
    function: Function,
    *,
    slack: float = USUAL_SLACK,
    originals: Sequence[Any] = (),
    waits: bool = False,
) -> _Implementation:
    """Judge `function` on its first call, on a later one, and as the graph will replay it."""
    run, inputs = case.runner(function), buffers.sets[0]
    for _ in range(2):
        buffers.restore()
        error = oracle.judge(run(*inputs), slack)
    for position in _changed(originals, inputs):
        if position not in case.overwrites:
            raise WrongResult(f"input {position} was overwritten, and the case does not allow it")
    buffers.restore()
    peak = peak_bytes(lambda: run(*inputs), device)
    if device.type != "cuda" or case.loop or waits:
        return _Implementation(run, None, error, peak)
    graph = timers.Graph(run, buffers)
    for outputs in graph.replayed_outputs():
        try:
            oracle.judge(outputs, slack)
        except WrongResult as wrong:
            raise WrongResult(f"when replayed from a CUDA graph, {wrong}") from None
    return _Implementation(run, graph, error, peak)


def _shortened(
    eager: _Implementation, ours: _Implementation, buffers: RotatingBuffers
) -> _Implementation:
    """Return `eager` with fewer calls in its graph, if its replay would take most of each round."""
    if not (eager.graph and ours.graph):
        return eager
    first = timers.device_times({OURS: ours.graph, EAGER: eager.graph}, 1)
    seconds = max(_EAGER_REPLAYS * len(buffers.sets) * first[OURS][0], _EAGER_SECONDS)
    # A power of two, so that nearly every run chooses the same.
    calls = 2 ** max(0, math.ceil(math.log2(seconds / first[EAGER][0])))
    if calls >= len(buffers.sets):
        return eager
    return replace(eager, graph=timers.Graph(eager.run, buffers, calls))


def _changed(originals: Sequence[Any], inputs: Sequence[Any]) -> Iterator[int]:
    for position, (before, after) in enumerate(zip(originals, inputs, strict=False)):
        if isinstance(before, Tensor) and not torch.equal(_bytes(before), _bytes(after)):
            yield position


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _time(
    implementations: dict[str, _Implementation],
    buffers: RotatingBuffers,
    device: torch.device,
    effort: Effort,
    looping: bool,
) -> tuple[timers.Samples, timers.Samples, bool]:
    """Return the latencies, the host costs, and whether the warm-up reached a steady state."""
    runs: dict[str, Callable[..., object]] = {name: e.run for name, e in implementations.items()}
    graphs = {name: e.graph for name, e in implementations.items() if e.graph}
    waiting = {name: runs.pop(name) for name in implementations if graphs and name not in graphs}
    if graphs:
        sample = partial(timers.device_times, graphs)
    elif looping:
        first = timers.loop_times(runs, buffers, device, 1, brief=runs)
        behind = [name for name in runs if first[name][0] >= _FAR_BEHIND * first[OURS][0]]
        sample = partial(timers.loop_times, runs, buffers, device, brief=[EAGER, *behind])
    else:
        sample = partial(timers.host_times, runs, buffers, device)
    steady = effort.warm_up_rounds is not None or timers.warm_up(sample)
    sample(effort.warm_up_rounds or 0)
    latency = sample(effort.rounds)
    if not graphs:  # On a CPU, and in a loop, the host's time is part of the latency.
        return latency, {}, steady
    if waiting:  # Afterwards, since the GPU idles in their loops and its clocks would drift.
        rounds = min(effort.rounds, _WAITING_ROUNDS)
        latency |= timers.loop_times(waiting, buffers, device, rounds, brief=[EAGER])
    others = {name: median(latency[name]) for name in runs if name != OURS}
    return latency, _host_costs(runs, others, buffers, device, effort), steady


def _host_costs(
    runs: Mapping[str, Callable[..., object]],
    brief: Mapping[str, float],
    buffers: RotatingBuffers,
    device: torch.device,
    effort: Effort,
) -> timers.Samples:
    """The peers have rounds of their own, so that ours is timed alike with and without them."""
    total, step = torch.ones(2, 4096, device=device)
    tracked = {name: runs[name] for name in (OURS, EAGER) if name in runs}
    peers = {name: run for name, run in runs.items() if name not in tracked}
    tracked[timers.NATIVE] = lambda *inputs: total.add_(step)
    rounds = min(effort.rounds, _HOST_ROUNDS)
    host = timers.host_times(tracked, buffers, device, rounds, brief)
    return host | timers.host_times(peers, buffers, device, rounds, brief) if peers else host


def short(samples: list[float]) -> list[float]:
    """Five digits are more than any timer here resolves, and keep the stored history small."""
    return [float(f"{sample:.5g}") for sample in samples]
