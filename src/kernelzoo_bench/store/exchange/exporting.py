"""A history as a long table: a row for each value."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from datetime import UTC, datetime
from typing import Any, TextIO

from ...schema.errors import UserError
from ...schema.metrics import CONTROL_TRAIT, DEVICE_TIME
from ..results import Result, Results, SeriesId
from ..traits import UNKNOWN_DIRECTION, traits_by_name
from . import cells
from .points import MOST_ROWS, label, unlabelled

COLUMNS = (
    *("commit", "date", "machine", "environment", "name", "parameters", "value", "unit"),
    *("direction", "status", "q25", "q75", "version", "details"),
)
_TRAITS = ("kernel_case", "host_clock", "op_name", CONTROL_TRAIT, UNKNOWN_DIRECTION)


def rows_of(results: Results, wanted: Callable[[SeriesId], bool]) -> Iterator[dict[str, Any]]:
    """Oldest first. Raises before the first row if there are too many."""
    keys: dict[Result, list[SeriesId]] = {result: [] for result in results.results}
    for every in (results.series, results.passed_over):
        for key in filter(wanted, every):
            is_case = results.benchmarks.get(key.benchmark, {}).get("kernel_case")
            if not (is_case or key in results.series):  # Only a hole in the benchmark's grid.
                continue
            for result in every[key]:
                keys[result].append(key)
    if (count := sum(map(len, keys.values()))) > MOST_ROWS:
        raise UserError(
            f"That is {count:,} rows, and the limit is {MOST_ROWS:,}. Choose with -b or -m."
        )
    return (row for result, own in keys.items() for row in _rows(results, result, own, wanted))


def _rows(
    results: Results, result: Result, keys: list[SeriesId], wanted: Callable[[SeriesId], bool]
) -> Iterator[dict[str, Any]]:
    own = replace(result)  # Its journal is then not kept for the rest of the export.
    journal, valued = own.journal, {key.case for key in keys}
    for name, measurement in journal.cases.items():  # A skipped case has no series.
        case = measurement.case
        labels = tuple(map(repr, case.params.values()))
        key = SeriesId(
            *result.setting, f"{case.suite}.{DEVICE_TIME.benchmark}", labels, case.version
        )
        if name not in valued and wanted(key):
            keys.append(key)
    unsaid, date = set(journal.cases), datetime.fromtimestamp(result.date_ms / 1000, UTC)
    for number, key in enumerate(keys):
        traits = results.benchmarks.get(key.benchmark) or traits_by_name(
            key.benchmark, key.case in journal.cases
        )
        names = traits.get("param_names", [])
        if len(names) != len(key.params):
            names = [f"param{n + 1}" for n in range(len(key.params))]
        values = [unlabelled(text) for text in key.params]
        details: dict[str, Any] = {
            "traits": {name: traits[name] for name in _TRAITS if traits.get(name)}
        }
        if tuple(map(label, values)) != key.params:
            details["labels"] = key.params
        if not results.is_current(key):
            details["retired"] = True
        if not number:
            details["setting"] = {"params": result.params, "env_vars": result.env_vars}
        if traits.get("kernel_case") and key.case in unsaid:
            unsaid.remove(key.case)
            records = journal.measured_under, journal.cases, journal.traces
            found = zip(
                ("run", "case", "trace"), (every.get(key.case) for every in records), strict=True
            )
            details |= {kind: asdict(record) for kind, record in found if record}
        series = results.series.get(key, {})
        low, high = own.quartiles.get((key.benchmark, key.params), (None, None))
        better = "higher" if traits.get("higher_is_better") else "lower"
        status = "failed" if series.get(result) is None else "ok"
        yield {
            "commit": result.commit,
            "date": date.isoformat(),
            "machine": result.machine,
            "environment": result.environment,
            "name": key.benchmark,
            "parameters": dict(zip(names, values, strict=True)),
            "value": series.get(result),
            "unit": traits.get("unit", ""),
            "direction": "" if UNKNOWN_DIRECTION in traits else better,
            "status": status if result in series else "skipped",
            "q25": low,
            "q75": high,
            "version": key.version or "",
            "details": details,
        }


def write_json_lines(rows: Iterable[dict[str, Any]], file: TextIO) -> None:
    file.writelines(json.dumps(row) + "\n" for row in rows)


def write_csv(rows: Iterable[dict[str, Any]], file: TextIO) -> None:
    def cell(value: object) -> object:
        if isinstance(value, dict):
            return json.dumps(value, separators=(",", ":"))
        return cells.as_text(value) if isinstance(value, str) else value

    writer = csv.writer(file)
    writer.writerow(COLUMNS)
    writer.writerows([cell(row[name]) for name in COLUMNS] for row in rows)
