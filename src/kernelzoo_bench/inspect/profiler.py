"""Run one implementation of a case under torch's profiler."""

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, record_function

from ..case import Case, Draw, Function
from ..measure.memory import held_bytes, peak_bytes
from ..measure.timers import synchronize
from ..schema.profiles import Profile, ProfileEvent, Recording
from ..workers.ranks import on_any_rank
from ..workload import Workload

_WARM_UP_CALLS = 3
_WARM_UP_SECONDS = 0.2
# CUPTI reports its own overheads, and the host's waits for the driver, as if they were work.
NOISE = frozenset(
    {
        "Activity Buffer Request",
        "Buffer Flush",
        "Command Buffer Full",
        "Driver Compiler",
        "Instrumentation",
        "Lazy Function Loading",
        "Resource",
        "Runtime Triggered Module Loading",
        "Unrecognized",
        "cudaDeviceSynchronize",
        "[memory]",
    }
)


def trace(
    label: str,
    case: Case | Workload,
    function: Function,
    device: torch.device,
    recording: Recording,
    chrome_trace: Path,
) -> Profile:
    if isinstance(case, Case):
        return _trace(
            _labelled_call(label, case, function, device), device, recording, chrome_trace
        )
    before = held_bytes(device)
    with function(case.build(Draw(device))) as step:
        profile = _trace(record_function(label)(step), device, recording, chrome_trace)
        return replace(profile, state_bytes=held_bytes(device) - before)


def _trace(
    call: Callable[[], object], device: torch.device, recording: Recording, chrome_trace: Path
) -> Profile:
    _warm_up(call, device)
    peak = peak_bytes(call, device)
    on_gpu = [ProfilerActivity.CUDA] if device.type == "cuda" else []
    with torch.profiler.profile(
        activities=[ProfilerActivity.CPU, *on_gpu],
        schedule=torch.profiler.schedule(
            wait=recording.wait, warmup=recording.warmup, active=recording.active, repeat=1
        ),
        record_shapes=recording.shapes,
        with_stack=recording.stacks,
        profile_memory=recording.memory,
        acc_events=True,  # There is one cycle, but torch warns of losing others without this.
    ) as profiler:
        unrecorded = recording.wait + recording.warmup
        for done in range(1, unrecorded + recording.active + 1):
            call()
            # The GPU runs behind the host, and must be in the same phase when recording turns.
            if done in (unrecorded, unrecorded + recording.active):
                synchronize(device)
            profiler.step()
    profiler.export_chrome_trace(str(chrome_trace))
    return summarise(profiler.events(), recording, peak)


def summarise(events: Iterable[Any], recording: Recording, peak: int) -> Profile:
    work = [
        event
        for event in events
        if not (event.is_user_annotation or event.name in NOISE)
        and not event.name.startswith("ProfilerStep")
        and not getattr(event, "is_python_function", False)
    ]
    kernels = [event for event in work if event.device_type.name == "CUDA"]
    return Profile(
        calls=recording.active,
        kernels=[
            ProfileEvent(event.name, event.time_range.elapsed_us() / 1e6) for event in kernels
        ],
        host=[
            ProfileEvent(
                event.name + (f" {event.input_shapes}" if event.input_shapes else ""),
                event.self_cpu_time_total / 1e6,
                event.self_cpu_memory_usage + event.self_device_memory_usage,
            )
            for event in work
            if event.device_type.name == "CPU"
        ],
        busy_seconds=_covered([(e.time_range.start, e.time_range.end) for e in kernels]) / 1e6,
        peak_bytes=peak,
    )


def _covered(intervals: list[tuple[float, float]]) -> float:
    total, reached = 0.0, -float("inf")
    for start, end in sorted(intervals):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _labelled_call(
    label: str, case: Case, function: Function, device: torch.device
) -> Callable[[], None]:
    inputs = case.inputs(Draw(device))
    ranges = ExitStack()

    def forward(*arguments: Any) -> Any:
        with record_function("forward"):
            result = function(*arguments)
        if case.output_grads:  # The runner goes on to the backward pass.
            ranges.enter_context(record_function("backward"))
        return result

    run = case.runner(forward)

    def call() -> None:
        with record_function(label), ranges:
            run(*inputs)

    return call


def _warm_up(call: Callable[[], object], device: torch.device) -> None:
    """Compile in the first call, then run for long enough that the clocks are up."""
    call()
    end, calls = time.perf_counter() + _WARM_UP_SECONDS, 1
    while calls < _WARM_UP_CALLS or on_any_rank(time.perf_counter() < end, device):
        call()
        synchronize(device)
        calls += 1
