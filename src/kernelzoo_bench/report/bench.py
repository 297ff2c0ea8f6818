"""A run's measurements as terminal text, Markdown or JSON."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from statistics import median

from ..schema.metrics import METRICS
from ..schema.records import CaseId, Conditions, Measurement
from ..schema.timing_warnings import run_warnings
from ..store.jsonl import FORMAT
from .markup import escape, markdown_table, plain_table
from .tables import describe, progress, tables

_HEADLINES = {metric.key: metric.samples for metric in METRICS if metric.key and metric.samples}


@dataclass(frozen=True)
class TerminalProgress:
    say: Callable[..., None]
    """Called as `print` is."""
    verbose: bool

    def started(self, conditions: Conditions) -> None:
        self.say(describe(conditions), *run_warnings(conditions, []), sep="\n")

    def measuring(self, case: CaseId, number: int, count: int) -> None:
        self.say(f"[{number}/{count}] {case}", end=" ")

    def measured(self, measurement: Measurement, output: str) -> None:
        self.say(progress(measurement))
        if self.verbose:
            self.say(output, end="")

    def stopped(self, reason: str) -> None:
        self.say(f"\nStopped early; the finished cases follow. {reason}")


def as_table(conditions: Conditions, measurements: list[Measurement]) -> str:
    blocks = [describe(conditions), *run_warnings(conditions, measurements)]
    return "\n\n".join([*blocks, *map(plain_table, tables(measurements))])


def as_markdown(conditions: Conditions, measurements: list[Measurement]) -> str:
    blocks = [escape(t) for t in (describe(conditions), *run_warnings(conditions, measurements))]
    return "\n\n".join([*blocks, *map(markdown_table, tables(measurements))])


def as_json(conditions: Conditions, measurements: list[Measurement]) -> str:
    document = {
        "format": FORMAT,
        "conditions": asdict(conditions),
        "warnings": run_warnings(conditions, measurements),
        "cases": [{"name": str(m.case), **_medians(m), **asdict(m)} for m in measurements],
    }
    return json.dumps(document, indent=1)


FORMATS: dict[str, Callable[[Conditions, list[Measurement]], str]] = {
    "table": as_table,
    "markdown": as_markdown,
    "json": as_json,
}


def _medians(measurement: Measurement) -> dict[str, float | None]:
    found = {n: f(measurement) for n, f in _HEADLINES.items() if measurement.status == "ok"}
    return {name: median(found[name]) if found.get(name) else None for name in _HEADLINES}
