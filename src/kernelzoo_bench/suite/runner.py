"""Measure and trace cases in a worker, from a process that need not import torch."""

import os
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self, TypeVar

from ..schema.effort import FULL, Effort
from ..schema.records import CaseId, Conditions, Measurement
from ..schema.traces import Trace
from ..workers.launchers import new_python
from ..workers.worker import Job, StartError, Worker, WorkerError, stop_all

Record = TypeVar("Record", Measurement, Trace)
TUNED = "its peers have tuned in this worker"


class CaseRunner:
    """The owner's side of a `case_worker.CaseWorker`."""

    def __init__(
        self,
        benchmark_dir: Path,
        *,
        package: str = "kernelzoo",
        build: str | None = None,
        python: str = sys.executable,
        environ: Mapping[str, str] = os.environ,
        deferred: bool = False,
    ) -> None:
        role = f"{__package__}.case_worker:CaseWorker"
        launcher = new_python(python, environ)
        self.worker = Worker(launcher, role, benchmark_dir.resolve(), package, build, deferred)
        self.output = ""
        """What the worker printed during the last case."""
        self._tuned: set[str] = set()
        self._has_tuned = False
        self._fallen_peers: dict[str, dict[str, str]] = defaultdict(dict)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        stop_all([self.worker], gently=not exception[0])

    def start(self) -> Conditions:
        conditions: Conditions = self.worker.call(Job("describe"))
        return conditions

    def measure(
        self,
        case: CaseId,
        *,
        timeout_seconds: float,
        effort: Effort = FULL,
        any_size: bool = False,
        hub_peers: Sequence[str] = (),
        waited: bool = False,
        peers: bool = True,
    ) -> Measurement:
        if peers:
            self.tune(case, timeout_seconds=timeout_seconds, any_size=any_size)
        if self._has_tuned:
            stop_all([self.worker])
            self._has_tuned = False
        options = (effort, any_size, list(hub_peers), waited, peers)
        return self._run_with_peers("measure", case, options, timeout_seconds)

    def tune(self, case: CaseId, *, timeout_seconds: float, any_size: bool = False) -> None:
        """Let the peers that tune fill their caches on disk, if they are asked for.

        The worker is then of no use for timing: after Quack's tuner, small kernels in a graph
        take up to half as long again. `measure` replaces it, so tuning every case before the
        first is measured saves a start for each.
        """
        if str(case) not in self._tuned:
            self._tuned.add(str(case))
            outcome = self._run_with_peers("tune", case, (any_size,), timeout_seconds)
            self._has_tuned |= outcome.reason == TUNED

    def trace(self, case: CaseId, *, timeout_seconds: float) -> Trace:
        """Find what `case` runs. A runner that traces must not measure, before or after."""
        return self._run(Job("trace", (case,), timeout_seconds), Trace)

    def _run_with_peers(
        self, method: str, case: CaseId, options: tuple[object, ...], timeout_seconds: float
    ) -> Measurement:
        """A peer that brings the worker down is left out of the case from then on."""
        without = self._fallen_peers[str(case)]
        while True:
            outcome = self._run(
                Job(method, (case, without, *options), timeout_seconds), Measurement
            )
            if outcome.status != "failed":
                return outcome
            stage, is_peer = self.worker.progress or ("the case's declaration", False)
            if not is_peer:
                return replace(outcome, reason=f"{outcome.reason} (in {stage})")
            without[stage] = outcome.reason

    def _run(self, job: Job, kind: type[Record]) -> Record:
        try:
            record: Record = self.worker.call(job)
        except StartError:
            raise
        except WorkerError as error:
            self.output = error.output
            return kind(job.arguments[0], "failed", error.reason)
        self.output = self.worker.new_output()
        return record
