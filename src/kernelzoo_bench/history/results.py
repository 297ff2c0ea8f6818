"""Any asv results folder as series, read without asv, git or torch."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from .journal import Contents, Journal

_NEWEST_FORMAT = 2


class ResultsError(Exception):
    pass


@dataclass(eq=False)
class Result:
    """One commit in one environment."""

    path: Path
    machine: str
    environment: str
    commit: str
    date_ms: float
    params: dict[str, Any]
    """What asv recorded of the machine and the environment."""

    @cached_property
    def journal(self) -> Contents:
        """Empty for results from stock asv."""
        return Journal.beside(self.path).read()


@dataclass(frozen=True)
class SeriesId:
    machine: str
    environment: str
    benchmark: str
    params: tuple[str, ...]
    version: str | None

    @property
    def name(self) -> str:
        return f"{self.benchmark}({', '.join(self.params)})" if self.params else self.benchmark

    @property
    def case(self) -> str:
        """For a kernel's benchmark, the name under which the journal has its case."""
        return f"{self.benchmark.rpartition('.')[0]}({', '.join(self.params)})"


Series = dict[Result, float | None]
"""Oldest first. None is a failure, and a skip is left out."""


@dataclass
class Results:
    results: list[Result] = field(default_factory=list)
    """Oldest first."""
    series: dict[SeriesId, Series] = field(default_factory=dict)
    benchmarks: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each one's traits, from benchmarks.json."""
    skipped: list[str] = field(default_factory=list)
    """The files that could not be read, and why."""


def read_results(
    folder: Path, order: Callable[[list[Result]], list[Result]] | None = None
) -> Results:
    """`order` sorts the results and can leave some out. The default is by the commits' dates."""
    files = sorted(path for path in folder.glob("*/*.json") if path.name != "machine.json")
    if not files:
        there = "has no MACHINE/COMMIT-ENV.json" if folder.is_dir() else "is not a folder"
        raise ResultsError(f"{folder} {there}; expected the results folder of an asv project")
    results = Results()
    cells: dict[Result, list[tuple[SeriesId, float | None]]] = {}
    for path in [*folder.glob("benchmarks.json"), *files]:
        try:
            data = json.loads(path.read_bytes())
            if path.parent == folder:
                results.benchmarks = {k: v for k, v in data.items() if isinstance(v, dict)}
            else:
                result = Result(
                    path,
                    path.parent.name,
                    str(data.get("env_name", "")),
                    str(data["commit_hash"]),
                    float(data["date"]),
                    {**data["params"]},
                )
                cells[result] = list(_cells(result, data))
        except (OSError, ValueError, ResultsError) as error:
            results.skipped.append(f"{path}: {error}")
        except (KeyError, TypeError, AttributeError, RecursionError) as error:
            results.skipped.append(f"{path}: not a file of asv's ({type(error).__name__}: {error})")
    by_date = sorted(cells, key=lambda result: result.date_ms)
    series: dict[SeriesId, Series] = defaultdict(dict)
    results.results = order(by_date) if order else by_date
    for result in results.results:
        for key, value in cells[result]:
            series[key][result] = value
    results.series = dict(series)
    return results


def _cells(result: Result, data: Mapping[str, Any]) -> Iterator[tuple[SeriesId, float | None]]:
    if data["version"] > _NEWEST_FORMAT:
        raise ResultsError(
            f"its format is {data['version']}, and {_NEWEST_FORMAT} is the last known"
        )
    for benchmark, row in data["results"].items():
        if data["version"] == 1:
            row = row if isinstance(row, dict) else {"result": row}
            row = row | {"version": data.get("benchmark_version", {}).get(benchmark)}
        else:
            row = dict(zip(data["result_columns"], row, strict=False))
        combinations = list(itertools.product(*row.get("params") or []))
        values = row.get("result")
        values = values if isinstance(values, list) else [values] * len(combinations)
        for params, value in zip(combinations, values, strict=True):
            if value is None or math.isfinite(value):
                key = tuple(map(str, params)), row.get("version") and str(row["version"])
                yield SeriesId(result.machine, result.environment, benchmark, *key), value
