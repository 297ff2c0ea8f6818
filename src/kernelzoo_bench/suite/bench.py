"""Measure the selected cases once, and store nothing."""

import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ..schema.effort import Effort
from ..schema.records import CaseId, Conditions, Measurement
from ..workers.worker import WorkerError
from .runner import CaseRunner
from .selection import Selection


class Progress(Protocol):
    """Hears how a run goes."""

    def started(self, conditions: Conditions) -> None: ...

    def measuring(self, case: CaseId, number: int, count: int) -> None: ...

    def measured(self, measurement: Measurement, output: str) -> None: ...

    def stopped(self, reason: str) -> None: ...


@dataclass(frozen=True)
class BenchRun:
    conditions: Conditions
    measurements: list[Measurement]
    finished: bool

    @property
    def exit_code(self) -> int:
        statuses = {measurement.status for measurement in self.measurements}
        if "wrong" in statuses:
            return 1
        return 0 if self.finished and "failed" not in statuses and "ok" in statuses else 2


def measure_cases(
    chosen: Selection,
    effort: Effort,
    build: str | None,
    hub_peers: Sequence[str],
    progress: Progress,
) -> BenchRun:
    """Return the cases that finished, also when the run is stopped."""
    runner = CaseRunner(chosen.folder, build=build)
    conditions = runner.start()
    measurements: list[Measurement] = []
    _on_stop(_interrupt_once)
    try:
        with runner:
            progress.started(conditions)
            for number, case in enumerate(chosen.cases, 1):
                progress.measuring(case, number, len(chosen.cases))
                measurement = runner.measure(
                    case,
                    timeout_seconds=chosen.timeout_seconds[case.suite],
                    effort=effort,
                    any_size=chosen.own_sizes,
                    hub_peers=hub_peers,
                )
                measurements.append(measurement)
                progress.measured(measurement, runner.output)
    except (KeyboardInterrupt, WorkerError) as error:
        progress.stopped(str(error))
    return BenchRun(conditions, measurements, len(measurements) == len(chosen.cases))


def _on_stop(handler: Callable[..., None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _interrupt_once(*_: object) -> None:
    """`timeout` and impatient users signal twice, and the second would lose the report."""
    _on_stop(lambda *_: None)
    raise KeyboardInterrupt
