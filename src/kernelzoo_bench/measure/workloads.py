"""Measure one workload: judge every implementation, then let the right ones take turns."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from typing import Any

import torch

from ..case import Draw, Unavailable
from ..history.records import EAGER, OURS, CaseId, Measurement, Timing
from ..workload import REQUEST_VARIABLE, SetUp, Workload
from . import ceilings
from .accuracy import Oracle, WrongResult
from .effort import Effort
from .harness import PEER_SLACK, short, summary
from .memory import held_bytes, peak_bytes
from .timers import synchronize, waited_seconds

# A turn starts from an empty memory cache, since near a full card one implementation's blocks
# would fragment the next one's. So turns are few, and each warms up again.
_ROUNDS_PER_TURN = 7
_STEADY_WITHIN = 0.05


def measure(
    case_id: CaseId,
    workload: Workload,
    device: torch.device,
    *,
    effort: Effort,
    without: Mapping[str, str] | None = None,
    announce: Callable[[str], None] = lambda stage: None,
) -> Measurement:
    """Like `harness.measure`. Peak memory includes the state, where the device can tell."""
    if reason := _why_not(workload, device):
        return Measurement(case_id, "skipped", reason)
    announce(EAGER)
    floor = ceilings.floor_seconds(workload, device) if device.type == "cuda" else None
    before = held_bytes(device)
    try:
        state = workload.build(Draw(device))
        truth, eager = workload.truth(state), workload.probe(state, workload.reference)
    except torch.OutOfMemoryError as error:
        return Measurement(case_id, "skipped", _too_large(error))
    oracle = Oracle.from_outputs(truth, eager)

    announce(OURS)
    try:
        errors = {OURS: oracle.judge(workload.probe(state, workload.ours))}
    except WrongResult as error:
        synchronize(device)
        return Measurement(case_id, "wrong", str(error))
    errors[EAGER] = oracle.judge(eager)
    set_ups, absent = {OURS: workload.ours, EAGER: workload.reference}, dict(without or {})
    for name, load in workload.peers.items():
        if name in set_ups:
            raise ValueError(f"a peer is named {name!r}, which is reserved; rename it")
        if device.type != "cuda":
            absent.setdefault(name, "peers are measured on a GPU only")
        if name in absent:
            continue
        announce(name)
        try:
            errors[name] = oracle.judge(workload.probe(state, set_up := load()), PEER_SLACK)
            set_ups[name] = set_up
        except Exception as error:
            torch.cuda.synchronize()  # Raises if the peer took the CUDA context with it.
            absent[name] = str(error) if isinstance(error, Unavailable) else summary(error)
    del truth, eager, oracle

    announce("the timers")
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in set_ups}
    peaks = dict.fromkeys(set_ups, 0)
    take_turn = partial(_turn, state, device, effort)
    for turn, first in enumerate(range(0, effort.rounds, _ROUNDS_PER_TURN)):
        names = list(samples)
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            try:
                times, peak = take_turn(set_ups[name], min(_ROUNDS_PER_TURN, effort.rounds - first))
            except torch.OutOfMemoryError as error:
                if name == OURS:
                    raise
                if name == EAGER:
                    return Measurement(case_id, "skipped", _too_large(error))
                absent[name] = summary(error)
                del samples[name]
                continue
            samples[name] += times
            peaks[name] = max(peaks[name], peak - before)
    timings = {}
    for name, times in samples.items():
        waited, issued = (short(list(column)) for column in zip(*times, strict=True))
        timings[name] = Timing(
            waited, issued if device.type == "cuda" else [], peaks[name], errors[name]
        )
    return Measurement(
        case_id,
        "ok",
        timings=timings,
        absent_peers=absent,
        bytes_moved=workload.bytes_moved,
        flops=workload.flops,
        floor_seconds=floor,
        steady=all(_steady(timing.latency_seconds) for timing in timings.values()),
        wall_clock=device.type == "cuda",
        tokens=workload.tokens,
    )


def _why_not(workload: Workload, device: torch.device) -> str | None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(device)[0]
        if free < workload.memory_bytes:
            return (
                f"needs at least {workload.memory_bytes / 2**30:.1f} GiB of GPU memory, "
                f"and {free / 2**30:.1f} are free"
            )
    if workload.on_request and os.environ.get(REQUEST_VARIABLE) != "1":
        return f"runs on request: set {REQUEST_VARIABLE}=1"
    return None


def _too_large(error: Exception) -> str:
    return f"the eager baseline does not fit in this GPU's memory ({summary(error)})"


def _turn(
    state: Any, device: torch.device, effort: Effort, set_up: SetUp, rounds: int
) -> tuple[list[tuple[float, float]], int]:
    """Return each step's wall and host times, and the most memory that was held."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    with set_up(state) as step:
        # The first step also makes what the others start with, such as an optimizer's moments.
        for _ in range(effort.warm_up_rounds or 1):
            step()
        peak = held_bytes(device) + peak_bytes(step, device)
        return [waited_seconds(step, device) for _ in range(rounds)], peak


def _steady(seconds: list[float]) -> bool:
    half = len(seconds) // 2
    return not half or abs(median(seconds[:half]) / median(seconds[half:]) - 1) <= _STEADY_WITHIN
