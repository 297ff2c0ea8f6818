"""A run's measurements as terminal text, Markdown or JSON."""

import json
from collections.abc import Callable
from dataclasses import asdict
from statistics import median

from ..history import figures
from ..history.journal import FORMAT
from ..history.markup import escape, markdown_table, plain_table
from ..history.records import Conditions, Measurement
from ..history.tables import describe, tables

_HEADLINE_FIGURES = {
    "latency_seconds": figures.latency,
    "host_seconds": figures.host_cost,
    "tokens_per_second": figures.token_rate,
    "speedup": figures.speedup,
    "speedup_vs_peer": figures.speedup_vs_peer,
    "peak_bytes": figures.peak_memory,
    "error": figures.error,
    "ceiling_percent": figures.ceiling_share,
}


def as_table(conditions: Conditions, measurements: list[Measurement]) -> str:
    blocks = [describe(conditions), *figures.doubts(conditions, measurements)]
    return "\n\n".join([*blocks, *map(plain_table, tables(measurements))])


def as_markdown(conditions: Conditions, measurements: list[Measurement]) -> str:
    blocks = [escape(t) for t in (describe(conditions), *figures.doubts(conditions, measurements))]
    return "\n\n".join([*blocks, *map(markdown_table, tables(measurements))])


def as_json(conditions: Conditions, measurements: list[Measurement]) -> str:
    document = {
        "format": FORMAT,
        "conditions": asdict(conditions),
        "warnings": figures.doubts(conditions, measurements),
        "cases": [{"name": str(m.case), **_medians(m), **asdict(m)} for m in measurements],
    }
    return json.dumps(document, indent=1)


FORMATS: dict[str, Callable[[Conditions, list[Measurement]], str]] = {
    "table": as_table,
    "markdown": as_markdown,
    "json": as_json,
}


def _medians(measurement: Measurement) -> dict[str, float | None]:
    found = {n: f(measurement) for n, f in _HEADLINE_FIGURES.items() if measurement.status == "ok"}
    return {name: median(found[name]) if found.get(name) else None for name in _HEADLINE_FIGURES}
