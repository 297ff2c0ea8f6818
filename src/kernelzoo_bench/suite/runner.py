"""Measure and trace cases in a worker, from a process that need not import torch."""

import os
import sys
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
ONLY_TUNED = "its peers have been tuned, and a new worker is to measure it"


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
        """Measure `case`. A peer that brings the worker down is left out of a second try."""
        without: dict[str, str] = {}
        tuned = False
        while True:
            arguments = (case, effort, any_size, without, list(hub_peers), waited, tuned, peers)
            measurement = self._run(Job("measure", arguments, timeout_seconds), Measurement)
            if measurement == Measurement(case, "skipped", ONLY_TUNED):
                tuned = True
                continue
            if measurement.status != "failed":
                return measurement
            stage, is_peer = self.worker.progress or ("the case's declaration", False)
            if not is_peer:
                return replace(measurement, reason=f"{measurement.reason} (in {stage})")
            without[stage] = measurement.reason

    def trace(self, case: CaseId, *, timeout_seconds: float) -> Trace:
        """Find what `case` runs. A runner that traces must not measure, before or after."""
        return self._run(Job("trace", (case,), timeout_seconds), Trace)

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
