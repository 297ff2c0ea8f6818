"""The roles of a check's workers. Each imports one side's package and does one kind of job."""

import gc
import os
import sys
from dataclasses import replace
from functools import partial

import torch

from ...case import Case, Unavailable
from ...inspect import tracer
from ...measure import harness, process, timers, workloads
from ...measure.accuracy import WrongResult
from ...measure.sampler import Sampler
from ...schema.comparisons import Examination
from ...schema.gpu import Gpu
from ...schema.pairs import Reading
from ...schema.records import CaseId, Conditions
from ...schema.traces import Trace
from ...store.packages import own_extensions
from ...suite.discovery import Suite, declare, load_suites, runnable_case
from ...suite.provenance import project_libraries
from ...suite.sides import WorkerConfig
from ...workload import Workload


def _load_suites(config: WorkerConfig) -> dict[str, Suite]:
    gc.freeze()  # A collection would copy every page that the fork shares.
    installed = config.side.installed
    installed.provenance.enforce()
    os.environ.update(own_extensions(installed.root, installed.root.with_suffix(".extensions")))
    suites = load_suites(config.benchmark_dir)
    installed.provenance.verify()
    return suites


class Builder:
    """Compiles kernels into Triton's cache, which needs neither a GPU nor its memory."""

    def __init__(self, config: WorkerConfig, gpu: Gpu) -> None:
        torch.set_num_threads(1)
        self._compiler = tracer.Compiler(gpu)
        self._suites = _load_suites(config)

    def build(self, case_id: CaseId) -> Trace:
        return self._compiler.trace(case_id, partial(declare, self._suites[case_id.suite], case_id))


class _OnDevice:
    def __init__(self, config: WorkerConfig) -> None:
        self._suites, self._any_size = _load_suites(config), config.any_size
        self._device, _, self._conditions = process.start(config.side.package)

    def _case(self, case_id: CaseId) -> Case | Workload:
        return runnable_case(self._suites[case_id.suite], case_id, self._device, self._any_size)

    def _clean_up(self) -> None:
        if not process.clean_up(self._device):
            raise RuntimeError("the case left the GPU unusable")
        gc.freeze()  # What is left has been imported, and later collections need not visit it.


class Examiner(_OnDevice):
    """Finds all that is exact: whether the result is right, its error, its memory and its trace."""

    def __init__(self, config: WorkerConfig) -> None:
        super().__init__(config)
        self._provenance = config.side.installed.provenance
        self._tracer = tracer.Tracer(
            self._device, partial(project_libraries, self._provenance.root)
        )

    def describe(self) -> tuple[Conditions, Gpu | None]:
        return self._conditions, process.current_gpu() if self._device.type == "cuda" else None

    def examine(self, case_id: CaseId) -> Examination:
        try:
            case = self._case(case_id)
        except Unavailable as error:
            return Examination("skipped", str(error))
        examination = self._judged(case)
        self._provenance.verify()
        self._clean_up()
        return examination

    def trace(self, case_id: CaseId) -> tuple[Trace, int]:
        """Also return how much device memory a process takes to time the case."""
        on_gpu = self._device.type == "cuda"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        trace = self._tracer.trace(case_id, partial(declare, self._suites[case_id.suite], case_id))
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
        return Examination("ok", error=error, peak_bytes=peak, caveat=getattr(case, "caveat", ""))


class Timer(_OnDevice):
    """Holds one case at a time, and takes a reading whenever it is its turn."""

    def __init__(self, config: WorkerConfig) -> None:
        super().__init__(config)
        torch.set_num_threads(1)  # A dozen pools would spin while another process is timed.
        self._samplers: list[Sampler] = []

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0] if self._device.type == "cuda" else sys.maxsize

    def prepare(self, case_id: CaseId, with_baseline: bool) -> None:
        case = self._case(case_id)
        self._samplers = [Sampler(case, self._device, lone=True)]
        # Two workloads would not fit.
        if with_baseline and isinstance(case, Case) and case.reference:
            self._samplers.append(Sampler(case, self._device, baseline=True))

    def read(self) -> Reading:
        ours, *baseline = [sampler.read() for sampler in self._samplers]
        return replace(ours, baseline_seconds=baseline[0].latency_seconds) if baseline else ours

    def release(self) -> None:
        while self._samplers:
            self._samplers.pop().close()
        self._clean_up()
