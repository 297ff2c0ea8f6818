"""Find out what one call of a case runs, for the causes of a change to be named.

CUPTI slows a process's launches for good, so a process that traces never times.
"""

import cProfile
import json
import re
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import torch

from ..case import Case, Unavailable
from ..measure.memory import allocations
from ..measure.rounds import short
from ..measure.sampler import Sampler
from ..measure.timers import synchronize
from ..measure.triton_cache import share_triton_cache
from ..schema.gpu import Gpu
from ..schema.records import CaseId
from ..schema.traces import Kernel, Trace
from ..workers.failures import summary
from ..workload import Workload
from . import fake_cuda
from .machine_code import LaunchRecorder, RecordedLaunch
from .native_code import find_binary
from .profiler import NOISE

_LONGEST_NAME = 200
_PYTHON_SECONDS = 0.01
_PYTHON_FUNCTIONS = 8
# What torch says when code reads a fake tensor's values, or asks for a real stream or event.
_NEEDS_A_GPU = re.compile(r"\b[Mm]eta\b|with CUDA enabled|NVIDIA driver|CUDA GPUs|dummy base class")


class Tracer:
    """Runs the case. On a CPU that shows its buffers and its Python, but no kernels."""

    def __init__(self, device: torch.device, libraries: Callable[[], list[Path]] = list) -> None:
        """`libraries` lists the project's own that are loaded, which may hold CUDA C++ kernels."""
        self._device, self._libraries = device, libraries
        self._recorder = LaunchRecorder() if device.type == "cuda" else None

    def trace(self, case_id: CaseId, declare: Callable[[], Case | Workload]) -> Trace:
        with closing(Sampler(declare(), self._device)) as sampler:
            buffers, buffer_bytes = allocations(sampler.call, self._device)
            return Trace(
                case_id,
                buffers=buffers,
                buffer_bytes=buffer_bytes,
                python_seconds=_python_seconds(sampler),
                kernels=_timed_kernels(sampler, self._recorder, self._libraries())
                if self._recorder
                else [],
            )


class Compiler:
    """Compiles the case's Triton kernels for `gpu`, and runs nothing. It takes over the process."""

    def __init__(self, gpu: Gpu) -> None:
        fake_cuda.install(gpu)
        share_triton_cache()
        self._recorder, self._architecture = LaunchRecorder(), f"sm_{gpu.capability}"

    def trace(self, case_id: CaseId, declare: Callable[[], Case | Workload]) -> Trace:
        try:
            case = declare()
        except Unavailable as error:
            return Trace(case_id, "skipped", str(error))
        if isinstance(case, Workload) or case.ranks:
            return Trace(case_id, "skipped", "its kernels are compiled only where it runs")
        try:
            call = fake_cuda.prepare(case)
            call()  # An autotuned kernel tries every configuration in its first call.
            kernels = _triton_kernels(*(_launches(call, self._recorder) for _ in range(2)))
        except (RuntimeError, AssertionError) as error:
            if _NEEDS_A_GPU.search(str(error)):
                return Trace(case_id, "skipped", f"it needs a real GPU ({summary(error)})")
            raise
        return Trace(case_id, kernels=list(kernels.values()), compiled_for=self._architecture)


def _launches(call: Callable[[], object], recorder: LaunchRecorder) -> list[RecordedLaunch]:
    with recorder.watching() as launches:
        call()
    return launches


def _triton_kernels(
    launches: list[RecordedLaunch], again: list[RecordedLaunch]
) -> dict[str, Kernel]:
    """Return one record for each binary, under Triton's key for it.

    A scalar that is different in the next call, such as a seed or a step, says nothing of the code.
    """
    repeated = {launch.metadata.hash: launch.scalars() for launch in reversed(again)}
    counts = Counter(launch.metadata.hash for launch in launches)
    kernels: dict[str, Kernel] = {}
    for launch in launches:
        if (key := launch.metadata.hash) not in kernels:
            steady = {
                n: v for n, v in launch.scalars().items() if repeated.get(key, {}).get(n) == v
            }
            kernels[key] = Kernel(
                launch.name, counts[key], None, [*launch.grid], launch.binary(), steady
            )
    return kernels


def _timed_kernels(
    sampler: Sampler, recorder: LaunchRecorder, libraries: list[Path]
) -> list[Kernel]:
    launches = _launches(sampler.call, recorder)
    triton = _triton_kernels(launches, _launches(sampler.call, recorder))
    # CUPTI knows kernels by name alone, and one name can stand for several binaries in turn.
    keys = {
        name: cycle([launch.metadata.hash for launch in launches if launch.name == name])
        for name in {launch.name for launch in launches}
    }
    times: dict[str, list[float]] = defaultdict(list)
    events, grids = _device_events(sampler, with_grids=bool(libraries))
    for name, seconds in added_seconds(events):
        times[next(keys[name]) if name in keys else name[:_LONGEST_NAME]].append(seconds)
    major, minor = torch.cuda.get_device_capability()
    native = {
        name[:_LONGEST_NAME]: (
            grids.get(name, []),
            find_binary(name, libraries, 10 * major + minor),
        )
        for name in {name for _, _, name in events} - keys.keys()
    }
    timed = [
        replace(
            triton.get(key)
            or Kernel(key, max(1, round(len(each) / sampler.calls)), None, *native[key]),
            seconds=short([sum(each) / sampler.calls])[0],
        )
        for key, each in times.items()
    ]
    return timed + [kernel for key, kernel in triton.items() if key not in times]


def added_seconds(events: Iterable[tuple[int, int, str]]) -> list[tuple[str, float]]:
    """From starts and ends in nanoseconds to how much later each kernel made the GPU finish.

    A kernel that starts early and waits for the one before would otherwise count that wait.
    """
    added, reached = [], 0
    for start, end, name in sorted(events):
        added.append((name, max(0, end - max(start, reached)) / 1e9))
        reached = max(reached, end)
    return added


def grids_in(chrome_trace: Path) -> dict[str, list[int]]:
    """Return the grid of each kernel's first launch."""
    events = json.loads(chrome_trace.read_bytes())["traceEvents"]
    kernels = (event for event in reversed(events) if event.get("cat") == "kernel")
    return {event["name"]: event.get("args", {}).get("grid", []) for event in kernels}


def _device_events(
    sampler: Sampler, with_grids: bool
) -> tuple[list[tuple[int, int, str]], dict[str, list[int]]]:
    if sampler.graph:
        sampler.graph.cool()
    torch.cuda.synchronize()
    with torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True) as run:
        (sampler.graph.replay if sampler.graph else sampler.call)()
    assert run.kineto_results is not None
    events = [
        (event.start_ns(), event.start_ns() + event.duration_ns(), event.name())
        for event in run.kineto_results.events()
        if event.device_type().name == "CUDA"
        and not (event.is_user_annotation() or event.name() in NOISE)
    ]
    if not with_grids:
        return events, {}
    with tempfile.TemporaryDirectory() as scratch:
        run.export_chrome_trace(file := f"{scratch}/trace.json")
        return events, grids_in(Path(file))


def _python_seconds(sampler: Sampler) -> dict[str, float]:
    profiler = cProfile.Profile(builtins=False)  # Their time then counts as their caller's.
    calls, end = 0, time.perf_counter() + _PYTHON_SECONDS
    while not calls or time.perf_counter() < end:
        profiler.runcall(sampler.call)
        synchronize(sampler.device)
        calls += 1
    seconds: dict[str, float] = defaultdict(float)
    for entry in profiler.getstats():
        file = Path(getattr(entry.code, "co_filename", __file__))
        if not (isinstance(entry.code, str) or file.is_relative_to(Path(__file__).parents[1])):
            seconds[f"{file.parent.name}/{file.name}:{entry.code.co_name}"] += entry.inlinetime
    longest = sorted(seconds, key=seconds.__getitem__, reverse=True)[:_PYTHON_FUNCTIONS]
    return dict(zip(longest, short([seconds[name] / calls for name in longest]), strict=True))
