"""Any asv results folder as series, read without asv, git or torch."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

from ..schema.errors import UserError
from . import jsonl
from .journal import Contents, Journal
from .jsonl import JournalError
from .traits import labels, listed_traits, traits_by_name

MOST_BYTES = 32 << 20
"""Of one file. The whole of kernelzoo's suite takes about a fiftieth of this for a commit."""
MOST_CELLS = 100_000
"""In one file. A few short lists of parameters can stand for billions."""

IMPORTED = "imported"
"""The environment of imported results that name none."""
IMPORTED_LIST = "imported.jsonl"
"""The traits of imported benchmarks, which a run would drop from benchmarks.json."""

_NEWEST_FORMAT = 2
_LAST_DATE_MS = 32e12  # The year 2984.
_MALFORMED = (KeyError, TypeError, AttributeError, RecursionError, ArithmeticError)


class ResultsError(UserError):
    pass


class NoResults(ResultsError):
    @classmethod
    def at(cls, folder: Path) -> "NoResults":
        there = "has no MACHINE/COMMIT-ENV.json" if folder.is_dir() else "is not a folder"
        return cls(f"{folder} {there}; expected the results folder of an asv project")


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
    env_vars: dict[str, Any] = field(default_factory=dict)
    complain: Callable[[str], None] = field(default=lambda text: None, repr=False)

    @property
    def setting(self) -> tuple[str, str]:
        return self.machine, self.environment

    @cached_property
    def journal(self) -> Contents:
        """Empty for results from stock asv. Of each list of samples it has the quartiles."""
        journal = Journal.beside(self.path)
        try:
            if journal.path.exists():
                check_size(journal.path)
            contents = journal.read(condensed=True)
        except (OSError, ResultsError, JournalError) as error:
            self.complain(f"{journal.path}: {str(error).removeprefix(f'{journal.path} ')}")
            return Contents()
        if damaged := contents.unreadable_lines:
            self.complain(f"{journal.path}: {len(damaged)} damaged line(s), from line {damaged[0]}")
        return contents

    @cached_property
    def quartiles(self) -> dict[tuple[str, tuple[str, ...]], tuple[float, float]]:
        """The lower and the upper, by benchmark and parameters, where asv stored them."""
        found = {}
        with suppress(OSError, ValueError, *_MALFORMED):
            data = json.loads(self.path.read_bytes())
            for benchmark, values in data["results"].items():
                row = dict(zip(data["result_columns"], values, strict=False))
                cells = itertools.product(*map(labels, row.get("params") or []))
                quartiles = (row.get(name) or [] for name in ("stats_q_25", "stats_q_75"))
                for params, low, high in zip(cells, *quartiles, strict=False):
                    if low and high and 0 < low <= high:
                        found[benchmark, params] = low, high
        return found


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

    def moved_to(self, result: Result) -> "SeriesId":
        return replace(self, machine=result.machine, environment=result.environment)

    @property
    def case(self) -> str:
        """For a kernel's benchmark, the name under which the journal has its case."""
        return f"{self.benchmark.rpartition('.')[0]}({', '.join(self.params)})"


Series = dict[Result, float | None]
"""Oldest first. None is a failure, and a skip is left out."""
_Row = tuple[list[SeriesId], list[float | None]]


@dataclass
class Results:
    results: list[Result] = field(default_factory=list)
    """Oldest first."""
    series: dict[SeriesId, Series] = field(default_factory=dict)
    benchmarks: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each one's traits, from benchmarks.json."""
    all_listed: bool = True
    """False if benchmarks.json is damaged, so that only imported benchmarks have traits."""
    skipped: list[str] = field(default_factory=list)
    """The files that could not be read, and why."""
    passed_over: dict[SeriesId, list[Result]] = field(default_factory=dict)
    """Where a plain asv benchmark was skipped. For a kernel's case, the journal says so."""

    def only(self, kept: Iterable[Result]) -> "Results":
        """Return some of the results as one line, in the order given, under the last one's keys."""
        place = {result: number for number, result in enumerate(kept)}
        lines, last = {result.setting for result in place}, next(reversed(place))
        series: dict[SeriesId, Series] = defaultdict(dict)
        passed_over: dict[SeriesId, list[Result]] = defaultdict(list)
        for key, points in self.series.items():
            if (key.machine, key.environment) in lines and (own := points.keys() & place.keys()):
                series[key.moved_to(last)] |= {result: points[result] for result in own}
        for key, results in self.passed_over.items():
            if (key.machine, key.environment) in lines:
                passed_over[key.moved_to(last)] += results
        ordered = {
            k: dict(sorted(v.items(), key=lambda own: place[own[0]])) for k, v in series.items()
        }
        return replace(self, results=list(place), series=ordered, passed_over=dict(passed_over))

    def traits(self, key: SeriesId) -> dict[str, Any]:
        if key.benchmark in self.benchmarks:
            return self.benchmarks[key.benchmark]
        return traits_by_name(key.benchmark, key.case in next(iter(self.series[key])).journal.cases)

    def is_current(self, key: SeriesId) -> bool:
        """Whether a run would add to this series. Without a list of benchmarks, any might."""
        traits = self.benchmarks.get(key.benchmark)
        if traits is None:
            return not (self.benchmarks and self.all_listed)
        axes = traits.get("params")
        listed = axes is None or (
            len(axes) == len(key.params) and all(map(list.__contains__, axes, key.params))
        )
        return listed and key.version in (None, traits.get("version", key.version))


def results_in(folder: Path) -> Path:
    """Return the results folder, given that one or the folder that holds it as `results`."""
    for own in (folder, folder / "results"):
        if (own / "benchmarks.json").is_file() or any(own.glob("*/machine.json")):
            return own
    return folder


def read_results(
    folder: Path,
    order: Callable[[list[Result]], list[Result]] | None = None,
    machines: Collection[str] = (),
) -> Results:
    """`order` sorts the results and can leave some out. The default is by the commits' dates."""
    files = sorted(path for path in folder.glob("*/*.json") if path.name != "machine.json")
    files = [path for path in files if not machines or path.parent.name in machines]
    if not files:
        raise NoResults.at(folder)
    results = Results()
    rows: dict[Result, list[_Row]] = {}
    taken: dict[tuple[str, str, str], Path] = {}
    keys = cache(_keys)
    # Of a file and a copy of it, the one with asv's own name is the shorter.
    for path in [*folder.glob("benchmarks.json"), *sorted(files, key=lambda p: len(p.name))]:
        try:
            check_size(path)
            data = json.loads(path.read_bytes())
            if path.parent == folder:
                results.benchmarks = {k: _traits(v) for k, v in data.items() if k != "version"}
                continue
            result = _result(path, data, results.skipped.append)
            own = list(_rows(result, data, keys))
            first = taken.setdefault((result.machine, result.environment, result.commit), path)
            if first != path:
                raise ResultsError(f"{first.name} has the same commit and environment")
            rows[result] = own
        except (OSError, ValueError, ResultsError) as error:
            results.skipped.append(f"{path}: {error}")
        except _MALFORMED as error:
            results.skipped.append(f"{path}: not a file of asv's ({type(error).__name__}: {error})")
    try:
        if imported := imported_traits(folder):
            # Among nothing but imported results, what is not listed has been retired.
            results.all_listed = bool(results.benchmarks) or not any(folder.glob("benchmarks.json"))
            results.benchmarks = imported | results.benchmarks
    except (OSError, ResultsError, JournalError) as error:
        results.skipped.append(str(error))
    by_date = sorted(rows, key=lambda result: (result.date_ms, result.path))
    series: dict[SeriesId, Series] = defaultdict(dict)
    results.results = order(by_date) if order else by_date
    for result in results.results:
        for row in rows.pop(result):
            for key, value in zip(*row, strict=True):
                if value is None or math.isfinite(value):
                    series[key][result] = value
                elif not results.benchmarks.get(key.benchmark, {}).get("kernel_case"):
                    results.passed_over.setdefault(key, []).append(result)
    results.series = dict(series)
    return results


def imported_traits(folder: Path) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}

    def add(entry: dict[str, Any]) -> None:
        found[str(entry["benchmark"]["name"])] = _traits(entry["benchmark"])

    if damaged := jsonl.replay(folder / IMPORTED_LIST, add):
        raise ResultsError(f"{folder / IMPORTED_LIST}: line {damaged[0]} is damaged")
    return found


def damaged_commits(machine_folder: Path) -> set[str]:
    """Return the first eight digits of the commits whose result files are not whole."""
    files = ((path, path.stat()) for path in machine_folder.glob("*-*.json") if path.is_file())
    return {p.name[:8] for p, stat in files if not _is_json(p, stat.st_mtime_ns, stat.st_size)}


@lru_cache(100_000)
def _is_json(path: Path, _changed_at: int, size: int) -> bool:
    try:
        return size > MOST_BYTES or isinstance(json.loads(path.read_bytes()), dict)
    except (ValueError, RecursionError):
        return False


def check_size(path: Path) -> None:
    if not path.is_file():
        raise ResultsError("it is not a plain file")
    if (size := path.stat().st_size) > MOST_BYTES:
        raise ResultsError(
            f"it has {size / 2**20:.1f} MiB, and the limit is {MOST_BYTES >> 20} MiB"
        )


def _traits(given: dict[str, Any]) -> dict[str, Any]:
    traits = listed_traits(given)
    _count_cells(traits.get("params", []), 0)
    return traits


def _result(path: Path, data: Mapping[str, Any], complain: Callable[[str], None]) -> Result:
    if data["version"] > _NEWEST_FORMAT:
        raise ResultsError(
            f"its format is {data['version']}, and {_NEWEST_FORMAT} is the last known"
        )
    commit, date_ms = data["commit_hash"], float(data["date"])
    if not (isinstance(commit, str) and commit.isalnum() and 0 <= date_ms < _LAST_DATE_MS):
        raise ResultsError("it has no commit and date")
    params, env_vars = {**data["params"]}, {**(data.get("env_vars") or {})}
    environment = str(data.get("env_name", ""))
    return Result(path, path.parent.name, environment, commit, date_ms, params, env_vars, complain)


def _rows(
    result: Result, data: Mapping[str, Any], keys: Callable[..., list[SeriesId]]
) -> Iterator[_Row]:
    count = 0
    for benchmark, row in data["results"].items():
        if data["version"] == 1:
            row = row if isinstance(row, dict) else {"result": row}
            row = row | {"version": data.get("benchmark_version", {}).get(benchmark)}
        else:
            row = dict(zip(data["result_columns"], row, strict=False))
        axes = tuple(map(labels, row.get("params") or []))
        count = _count_cells(axes, count)
        version = str(row["version"]) if row.get("version") else None
        own = keys(result.machine, result.environment, benchmark, axes, version)
        values = row.get("result")
        values = values if isinstance(values, list) else [values] * len(own)
        if len(values) != len(own):
            raise ResultsError(f"{benchmark} has {len(values)} values for {len(own)} cases")
        yield own, [None if value is None else value * 1.0 for value in values]


def _keys(
    machine: str, environment: str, name: str, axes: Iterable[Iterable[str]], version: str | None
) -> list[SeriesId]:
    return [SeriesId(machine, environment, name, own, version) for own in itertools.product(*axes)]


def _count_cells(axes: Iterable[Any], before: int) -> int:
    count = before + math.prod(map(len, axes))
    if count > MOST_CELLS:
        raise ResultsError(f"it lists more values than the limit of {MOST_CELLS:,}")
    return count
