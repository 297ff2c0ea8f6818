"""The role of the worker that holds the GPU for `asv run` and `kernelzoo bench`."""

import gc
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..case import Case, Draw, Unavailable
from ..inspect.precompile import early_peers, precompile
from ..measure import harness, peer_choice, process, workloads
from ..measure.rounds import short
from ..measure.waiting import waited_samples
from ..schema.effort import Effort
from ..schema.errors import UserError
from ..schema.gpu import Gpu
from ..schema.records import CaseId, Conditions, Measurement
from ..schema.traces import Trace
from ..store.packages import benchmarks_digest, installation_digest, libraries_digest
from ..workers.child import report_progress
from ..workers.failures import summary
from . import hub
from .discovery import declare, load_suites, runnable_case
from .provenance import Provenance, project_libraries
from .runner import TUNED, Record

if TYPE_CHECKING:
    from ..inspect.tracer import Compiler, Tracer


class CaseWorker:
    """A case that raises costs only itself. The process goes on while its GPU is `usable`."""

    def __init__(
        self, benchmark_dir: Path, package: str, build: str | None, deferred: bool
    ) -> None:
        """If `deferred`, it leaves the GPU alone until its first job other than `prepare`."""
        peer_choice.choice()  # A bad value is refused once, and not by every case.
        self._provenance = Provenance.inherited()
        if self._provenance:
            self._provenance.enforce()
        self._suites = load_suites(benchmark_dir)
        try:
            # `kernels` names a build's module after its id, which tells one build from another.
            built = {"build": hub.substitute(package, build).__name__} if build else {}
        except Unavailable as error:
            raise UserError(str(error)) from None
        self._benchmark_dir, self._package, self._built = benchmark_dir, package, built
        # Now, since a peer's import may add to the path: setuptools adds what it bundles.
        self._libraries = libraries_digest(self._provenance.names) if self._provenance else None
        self._conditions: Conditions | None = None
        self.usable = True
        if not deferred:
            self.describe()

    def describe(self) -> Conditions:
        self._conditions = self._conditions or self._start()
        return self._conditions

    def _start(self) -> Conditions:
        self._device, self._card, conditions = process.start(self._package)
        conditions = replace(conditions, versions=conditions.versions | self._built)
        if self._provenance:
            self._provenance.verify()
            conditions = replace(
                conditions,
                package_digest=installation_digest(Path(self._provenance.root)),
                benchmarks_digest=benchmarks_digest(self._benchmark_dir),
                libraries_digest=self._libraries,
            )
        gc.freeze()  # The collections after each case and at exit need not visit what is imported.
        return conditions

    def prepare(self, cases: list[CaseId], peers: bool) -> bool:
        """Import what these cases need. Return whether that has left the GPU alone."""
        # These import Triton, which a CPU can do without.
        from triton.runtime.cache import triton_key

        from ..measure.triton_cache import share_triton_cache

        share_triton_cache()
        triton_key()  # It hashes Triton's own files.
        for case_id in cases:
            with suppress(Exception):  # It shows when the case runs.
                case = declare(self._suites[case_id.suite], case_id)
                for load in early_peers(case) if peers else ():
                    with suppress(Exception):
                        load()
        return not process.holds_a_context()

    def measure(self, case_id: CaseId, *options: Any) -> Measurement:
        return self._guarded(Measurement, self._measure, case_id, *options)

    def tune(self, case_id: CaseId, *options: Any) -> Measurement:
        """If the result's reason is `TUNED`, this worker must not measure."""
        if peer_choice.choice() != "all":
            return Measurement(case_id, "skipped")
        return self._guarded(Measurement, self._tune, case_id, *options)

    def trace(self, case_id: CaseId) -> Trace:
        return self._guarded(Trace, self._trace, case_id)

    def precompile(self, case_id: CaseId, peers: bool) -> Measurement:
        """The result is "failed" or "skipped". A worker that has done this must not measure."""
        return self._guarded(Measurement, self._precompile, case_id, peers)

    def _guarded(
        self, kind: type[Record], work: Callable[..., Record], case_id: CaseId, *options: Any
    ) -> Record:
        self.describe()
        try:
            record = work(case_id, *options)
            if self._provenance:
                self._provenance.verify()
        except Exception as error:
            traceback.print_exc()
            record = kind(case_id, "failed", summary(error))
        self.usable &= process.clean_up(self._device)
        return record

    def _measure(
        self,
        case_id: CaseId,
        without: dict[str, str],
        effort: Effort,
        any_size: bool,
        hub_peers: list[str],
        waited: bool,
        peers: bool,
    ) -> Measurement:
        try:
            case = runnable_case(self._suites[case_id.suite], case_id, self._device, any_size)
        except Unavailable as error:
            return Measurement(case_id, "skipped", str(error))
        case = case if peers else replace(case, peers={})
        measure: Callable[..., Measurement] = workloads.measure
        if isinstance(case, Case):
            case, measure = hub.with_hub_peers(case, hub_peers), harness.measure
        with _nvtx_range(str(case_id), self._device):
            result = measure(
                case_id,
                case,
                self._device,
                effort=effort,
                without=without,
                announce=lambda stage: report_progress((stage, stage in case.peers)),
            )
        if waited and result.status == "ok":
            report_progress(("time_call", False))
            result = replace(result, waited_seconds=short(waited_samples(case)))
        if self._card and result.status == "ok":
            result = replace(result, card=self._card.state(own_processes=1))
        return result

    def _tune(self, case_id: CaseId, without: dict[str, str], any_size: bool) -> Measurement:
        try:
            case = runnable_case(self._suites[case_id.suite], case_id, self._device, any_size)
        except Unavailable:
            return Measurement(case_id, "skipped")
        tuned = False
        if isinstance(case, Case):
            for name in [n for n in case.peers if n in case.tuning and n not in without]:
                report_progress((name, True))
                with suppress(Exception):  # It shows when the peer is measured.
                    peer, tuned = case.peers[name](), True
                    case.runner(peer)(*case.inputs(Draw(self._device)))
        return Measurement(case_id, "skipped", TUNED if tuned else "")

    def _trace(self, case_id: CaseId) -> Trace:
        return _tracer(self._device).trace(
            case_id, partial(declare, self._suites[case_id.suite], case_id)
        )

    def _precompile(self, case_id: CaseId, peers: bool) -> Measurement:
        with suppress(Unavailable):
            case = runnable_case(self._suites[case_id.suite], case_id, self._device, any_size=False)
            precompile(case, self._device, peers)
        return Measurement(case_id, "skipped")


def own_libraries() -> list[Path]:
    provenance = Provenance.inherited()
    return project_libraries(provenance.root if provenance else None)


@cache
def _tracer(device: torch.device) -> "Tracer | Compiler":
    # Imports Triton, which most runs on a CPU do without.
    from ..inspect.tracer import Compiler, Tracer

    return Tracer(device, own_libraries) if device.type == "cuda" else Compiler(Gpu())


def _nvtx_range(name: str, device: torch.device) -> Any:
    # torch treats the name as a format string.
    return torch.cuda.nvtx.range("{}", name) if device.type == "cuda" else nullcontext()
