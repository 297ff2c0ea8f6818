"""A run's measurements as terminal text, Markdown or JSON."""

import json
import re
from collections.abc import Callable
from dataclasses import asdict
from statistics import median

from tabulate import tabulate

from ..history import figures
from ..history.journal import FORMAT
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
    for table in tables(measurements):
        grid = [_grid(table.header, table.rows, "simple")] if table.rows else []
        blocks.append("\n".join([table.title, *grid, *table.notes]))
    return "\n\n".join(blocks)


def as_markdown(conditions: Conditions, measurements: list[Measurement]) -> str:
    blocks = [_escape(t) for t in (describe(conditions), *figures.doubts(conditions, measurements))]
    for table in tables(measurements):
        blocks.append(f"### {_escape(table.title)}")
        if table.rows:
            header, *rows = [list(map(_escape, row)) for row in (table.header, *table.rows)]
            blocks.append(_grid(header, rows, "pipe"))
        if table.notes:
            blocks.append("\n".join(f"- {_escape(note)}" for note in table.notes))
    return "\n\n".join(blocks)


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


def _grid(header: list[str], rows: list[list[str]], style: str) -> str:
    return tabulate(rows, header, tablefmt=style, disable_numparse=True, stralign="right")


def _escape(text: str) -> str:
    """Keep a name or a message from being read as markup. An inner underscore never is."""
    return re.sub(r"[\\`*\[\]<>|&~]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))
