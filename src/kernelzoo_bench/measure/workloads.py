"""Measure one workload: judge every implementation, then let the right ones take turns."""

import os
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

import torch

from ..case import Draw, Outputs
from ..schema.effort import Effort
from ..schema.records import (
    EAGER,
    NOT_REQUESTED,
    OURS,
    REQUEST_VARIABLE,
    CaseId,
    Measurement,
    Timing,
)
from ..workers.failures import summary
from ..workload import SetUp, Workload
from . import ceilings
from .accuracy import Oracle, WrongResult
from .harness import PEER_SLACK, admit_peers
from .memory import held_bytes, peak_bytes
from .rounds import short
from .timers import Samples, in_turn, synchronize, waited_seconds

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
    if reason := why_not(workload, device):
        return Measurement(case_id, "skipped", reason)
    announce(EAGER)
    floor = ceilings.floor_seconds(workload, device) if device.type == "cuda" else None
    before = held_bytes(device)
    try:
        state = workload.build(Draw(device))
        error_of, eager_error = _judge(workload, state)
    except torch.OutOfMemoryError as error:
        return Measurement(case_id, "skipped", _too_large(error))

    announce(OURS)
    set_ups = {OURS: workload.ours, EAGER: workload.reference}
    try:
        errors = {OURS: error_of(workload.ours, 2), EAGER: eager_error}
    except WrongResult as error:
        synchronize(device)
        return Measurement(case_id, "wrong", str(error))

    def admit(name: str, set_up: SetUp) -> None:
        errors[name], set_ups[name] = error_of(set_up, PEER_SLACK), set_up

    absent = admit_peers(workload.peers, admit, device, without, announce)

    announce("the timers")
    samples: Samples = {name: [] for name in set_ups}
    peaks = dict.fromkeys(set_ups, 0)
    turns = [min(_ROUNDS_PER_TURN, left) for left in range(effort.rounds, 0, -_ROUNDS_PER_TURN)]
    for number, (name, set_up) in enumerate(in_turn(set_ups, len(turns))):
        if name in absent:
            continue
        try:
            times, peak = _turn(state, device, effort, set_up, turns[number // len(set_ups)])
        except torch.OutOfMemoryError as error:
            if name == OURS:
                raise
            if name == EAGER:
                return Measurement(case_id, "skipped", _too_large(error))
            absent[name] = summary(error)
            del samples[name]
        else:
            samples[name] += times
            peaks[name] = max(peaks[name], peak - before)
    timings = {n: Timing(short(times), [], peaks[n], errors[n]) for n, times in samples.items()}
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


def judge(workload: Workload, device: torch.device) -> tuple[float, int]:
    """Return the error and the peak bytes of ours, as `measure` would, or raise `WrongResult`."""
    before = held_bytes(device)
    state = workload.build(Draw(device))
    error = _judge(workload, state)[0](workload.ours, 2)
    return error, _turn(state, device, Effort(), workload.ours, 0)[1] - before


def _judge(workload: Workload, state: Any) -> tuple[Callable[[SetUp, float], float], float]:
    """Return a judge that holds no device memory, and the reference's own error."""

    def probe(set_up: SetUp) -> Outputs:
        return tuple(output.cpu() for output in workload.probe(state, set_up))

    truth, eager = tuple(t.cpu() for t in workload.truth(state)), probe(workload.reference)
    oracle = Oracle.from_outputs(truth, eager)
    return lambda set_up, slack: oracle.judge(probe(set_up), slack), oracle.judge(eager)


def why_not(workload: Workload, device: torch.device) -> str | None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(device)[0]
        if free < workload.memory_bytes:
            return (
                f"needs at least {workload.memory_bytes / 2**30:.1f} GiB of GPU memory, "
                f"and {free / 2**30:.1f} are free"
            )
    if workload.on_request and os.environ.get(REQUEST_VARIABLE) != "1":
        return NOT_REQUESTED
    return None


def _too_large(error: Exception) -> str:
    return f"the eager baseline does not fit in this GPU's memory ({summary(error)})"


def _turn(
    state: Any, device: torch.device, effort: Effort, set_up: SetUp, rounds: int
) -> tuple[list[float], int]:
    """Return each step's wall time, and the most memory that was held."""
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
