"""What runs inside a check's processes. Each imports one side's package and has one job."""

import gc
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..case import Case, Unavailable
from ..history.judgements import Examination
from ..history.pairs import Reading
from ..history.records import CaseId, Conditions
from ..history.traces import Trace
from ..measure import harness, host, process, timers, tracer, workloads
from ..measure.accuracy import WrongResult
from ..measure.gpu import Gpu
from ..measure.subject import Subject
from ..suites import Suite, load_suites
from ..workload import Workload
from .sides import Side


@dataclass(frozen=True)
class Brief:
    side: Side
    benchmark_dir: Path
    any_size: bool

    def load(self) -> dict[str, Suite]:
        gc.freeze()  # A collection would copy every page that the fork shares.
        name = self.side.package.name
        sys.path.insert(0, str(self.side.package.parent))
        extensions = self.side.package.parent.with_suffix(".extensions")
        os.environ.update(host.own_extensions(self.side.package, extensions))
        suites = load_suites(self.benchmark_dir)
        if host.package_digest(name) != self.side.digest:
            raise ImportError(
                f"`import {name}` does not load the code of {self.side.version}. Look for "
                "something that edits sys.path, such as a benchmark module."
            )
        return suites


class Builder:
    """Compiles kernels into Triton's cache, which needs neither a GPU nor its memory."""

    def __init__(self, brief: Brief, gpu: Gpu) -> None:
        torch.set_num_threads(1)
        self._compiler = tracer.Compiler(gpu)
        self._suites = brief.load()

    def build(self, case_id: CaseId) -> Trace:
        return self._compiler.trace(self._suites[case_id.suite], case_id)


class _OnDevice:
    def __init__(self, brief: Brief) -> None:
        self._suites, self._any_size = brief.load(), brief.any_size
        self._device, _, self._conditions = process.start(brief.side.package.name)

    def _case(self, case_id: CaseId) -> Case | Workload:
        return process.declared(self._suites[case_id.suite], case_id, self._device, self._any_size)

    def _clean_up(self) -> None:
        if not process.clean_up(self._device):
            raise RuntimeError("the case left the GPU unusable")
        gc.freeze()  # What is left has been imported, and later collections need not visit it.


class Examiner(_OnDevice):
    """Finds all that is exact: whether the result is right, its error, its memory and its trace."""

    def __init__(self, brief: Brief) -> None:
        super().__init__(brief)
        self._tracer = tracer.Tracer(self._device)

    def describe(self) -> tuple[Conditions, Gpu | None]:
        return self._conditions, Gpu.current() if self._device.type == "cuda" else None

    def examine(self, case_id: CaseId) -> Examination:
        try:
            case = self._case(case_id)
        except Unavailable as error:
            return Examination("skipped", str(error))
        examination = self._judged(case)
        self._clean_up()
        return examination

    def trace(self, case_id: CaseId) -> tuple[Trace, int]:
        """Also return how much device memory a process takes to time the case."""
        on_gpu = self._device.type == "cuda"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        trace = self._tracer.trace(self._suites[case_id.suite], case_id)
        room_bytes = torch.cuda.max_memory_reserved() if on_gpu else 0
        self._clean_up()
        return trace, room_bytes

    def _judged(self, case: Case | Workload) -> Examination:
        try:
            if isinstance(case, Case):
                error, peak = harness.judge(case, self._device)
            elif reason := workloads.why_not(case, self._device):
                return Examination("skipped", reason)
            else:
                error, peak = workloads.judge(case, self._device)
        except WrongResult as wrong:
            timers.synchronize(self._device)  # A fault is the better explanation, if there was one.
            return Examination("wrong", str(wrong))
        return Examination("ok", error=error, peak_bytes=peak)


class Timer(_OnDevice):
    """Holds one case at a time, and takes a reading whenever it is its turn."""

    def __init__(self, brief: Brief) -> None:
        super().__init__(brief)
        torch.set_num_threads(1)  # A dozen pools would spin while another process is timed.
        self._subjects: list[Subject] = []

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0] if self._device.type == "cuda" else sys.maxsize

    def prepare(self, case_id: CaseId, with_baseline: bool) -> None:
        case = self._case(case_id)
        self._subjects = [Subject(case, self._device)]
        if with_baseline and isinstance(case, Case):  # Two workloads would not fit.
            self._subjects.append(Subject(case, self._device, baseline=True))

    def read(self) -> Reading:
        ours, *baseline = [subject.read() for subject in self._subjects]
        return replace(ours, baseline_seconds=baseline[0].latency_seconds) if baseline else ours

    def release(self) -> None:
        while self._subjects:
            self._subjects.pop().close()
        self._clean_up()
