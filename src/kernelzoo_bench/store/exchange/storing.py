"""Add points to a results folder, in asv's format. All is checked before anything is written."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msgspec import ValidationError, convert

from ...schema.records import Conditions, Measurement
from ...schema.traces import Trace
from ..atomic import replacement_for
from ..journal import Journal
from ..jsonl import FORMAT
from ..results import IMPORTED_LIST, MOST_BYTES, MOST_CELLS, imported_traits
from ..traits import listed_traits
from .points import BadInput, Point, unlabelled

JOINED = "parameters"
"""The one parameter of a benchmark whose own are too far from a grid."""
JOURNAL_RECORDS = {"run": Conditions, "case": Measurement, "trace": Trace}

_COLUMNS = ["result", "params", "version", "stats_q_25", "stats_q_75"]
_SMALL_GRID, _SPARSE = 1000, 10
_Cells = dict[tuple[str, ...], dict[str, Any]]


@dataclass(frozen=True)
class Stored:
    new: int
    replaced: int
    known: int
    commits: int
    machines: list[str]


def store_points(points: list[Point], folder: Path, replacing: bool) -> Stored:
    listed = imported_traits(folder)
    by_name = defaultdict(list)
    for point in points:
        by_name[point.name].append(point)
    measured = _measured_traits(folder)
    by_file = defaultdict(list)
    for name, own in by_name.items():
        traits, own = _described(own, measured.get(name) or listed.get(name))
        if not all(point.details.get("retired") for point in own):
            listed[name] = listed_traits(traits)
        for point in own:
            by_file[Path(point.machine, f"{point.commit[:8]}-{point.environment}.json")].append(
                point
            )
    files, outcomes = {}, []
    for path, own in by_file.items():
        files[folder / path], states = _merged(folder / path, own, replacing)
        outcomes += states
        files |= _journal(folder / path, own)
        if not (about := folder / path.parent / "machine.json").exists():
            files[about] = json.dumps({"machine": path.parent.name, "version": 1})
    lines = (
        json.dumps({"format": FORMAT, "benchmark": own}, sort_keys=True) + "\n"
        for _, own in sorted(listed.items())
    )
    _write({folder / IMPORTED_LIST: "".join(lines), **files})
    new, replaced, known = map(outcomes.count, ("new", "replaced", "known"))
    commits, machines = {p.commit for p in points}, {p.machine for p in points}
    return Stored(new, replaced, known, len(commits), sorted(machines))


def _measured_traits(folder: Path) -> dict[str, dict[str, Any]]:
    try:
        listed = json.loads((folder / "benchmarks.json").read_bytes())
        return {name: listed_traits(own) for name, own in listed.items() if name != "version"}
    except (OSError, ValueError, AttributeError, TypeError):
        return {}


def _described(
    points: list[Point], known: Mapping[str, Any] | None
) -> tuple[dict[str, Any], list[Point]]:
    """Return one benchmark's traits, and its points with a label for each of its parameters."""
    current = [point for point in points if not point.details.get("retired")] or points
    first = current[0]
    names = list(dict.fromkeys(name for point in current for name in point.params))
    grid = math.prod(len({point.params.get(name) for point in current}) for name in names)
    sparse = grid > max(
        _SMALL_GRID, _SPARSE * len({(*point.params.values(),) for point in current})
    )
    traits = dict(known or {}) or {
        **first.details.get("traits", {}),
        "name": first.name,
        "unit": first.unit,
        "higher_is_better": bool(first.higher_is_better),
        "param_names": [JOINED] if sparse and not first.details else names,
        "version": first.version or None,
    }
    for point in current:
        if (point.unit, bool(point.higher_is_better)) != (
            traits.get("unit", ""),
            bool(traits.get("higher_is_better")),
        ):
            better = "higher" if traits.get("higher_is_better") else "lower"
            raise BadInput(
                f"{point.where}: elsewhere {point.name} is in {traits.get('unit')}, and {better} "
                "is better. Give this one a name of its own."
            )
    labelled = [_labelled(point, traits["param_names"]) for point in points]
    axes = traits.get("params") or [[] for _ in traits["param_names"]]
    fitting = [(*p.params.values(),) for p in labelled if not p.details.get("retired")]
    traits["params"] = _axes(axes, fitting)
    if math.prod(map(len, traits["params"])) > MOST_CELLS:
        raise BadInput(
            f"{first.where}: the parameters of {first.name} span over {MOST_CELLS:,} cases"
        )
    version = traits.get("version") or ""
    return traits, [
        own if own.details else replace(own, version=own.version or version) for own in labelled
    ]


def _labelled(point: Point, names: list[str]) -> Point:
    if "labels" in point.details:
        return replace(
            point, params=dict(zip(point.params, map(str, point.details["labels"]), strict=False))
        )
    if point.details.get("retired"):
        return point
    if names == [JOINED] and [*point.params] != names:
        text = ", ".join(f"{name}={unlabelled(own)}" for name, own in sorted(point.params.items()))
        return replace(point, params={JOINED: repr(text)})
    given = {name.casefold(): own for name, own in point.params.items()}
    if extra := given.keys() - map(str.casefold, names):
        raise BadInput(
            f"{point.where}: {point.name} is stored without the parameter {min(extra)}. "
            "Give it a name of its own."
        )
    return replace(point, params={name: given.get(name.casefold(), "None") for name in names})


def _axes(known: Iterable[Iterable[str]], cases: list[tuple[str, ...]]) -> list[list[str]]:
    return [
        list(dict.fromkeys([*axis, *(own[n] for own in cases)])) for n, axis in enumerate(known)
    ]


def _merged(path: Path, points: list[Point], replacing: bool) -> tuple[str, list[str]]:
    """Return the file's new text, and for each point whether it was new, replaced or known."""
    first = points[0]
    setting: Any = next((p.details["setting"] for p in points if "setting" in p.details), {})
    data: dict[str, Any] = {
        "version": 2,
        "commit_hash": first.commit,
        "date": round(first.date_ms or 0),
        "env_name": first.environment,
        "params": {**setting.get("params", {}), "machine": first.machine},
        "python": "",
        "requirements": {},
        "env_vars": setting.get("env_vars", {}),
        "result_columns": _COLUMNS,
        "results": {},
    }
    if path.exists():
        try:
            data = json.loads(old := path.read_text())
            shorter, longer = sorted((data["commit_hash"], first.commit), key=len)
            if data["version"] != 2 or not longer.startswith(shorter):
                raise ValueError("it is of another commit or format")
        except (ValueError, KeyError, TypeError) as error:
            raise BadInput(f"{path} is in the way: {error}") from None
    by_name, states = defaultdict(list), list[str]()
    for point in points:
        by_name[point.name].append(point)
    for name, own in by_name.items():
        row = dict(zip(data["result_columns"], data["results"].get(name, ()), strict=False))
        cells, before = _cells(row), len(states)
        states += [_add(cells, point, replacing) for point in own]
        if set(states[before:]) != {"known"} or not row:
            data["results"][name] = _row(
                cells, row | {"version": own[0].version or None}, data["result_columns"], own[0]
            )
    text = old if path.exists() and set(states) == {"known"} else json.dumps(data)
    total = sum(
        len(dict(zip(data["result_columns"], row, strict=False)).get("result") or ())
        for row in data["results"].values()
    )
    if len(text) > MOST_BYTES or total > MOST_CELLS:
        raise BadInput(
            f"{first.where}: one commit would have over {MOST_CELLS:,} values "
            f"or {MOST_BYTES >> 20} MiB"
        )
    return text, states


def _per_cell(column: str) -> bool:
    return column in ("result", "samples") or column.startswith("stats_")


def _cells(row: Mapping[str, Any]) -> _Cells:
    cases = list(itertools.product(*row.get("params") or [])) if row else []
    columns = {name: own or [None] * len(cases) for name, own in row.items() if _per_cell(name)}
    return {case: {name: own[n] for name, own in columns.items()} for n, case in enumerate(cases)}


def _add(cells: _Cells, point: Point, replacing: bool) -> str:
    case = (*point.params.values(),)
    old = cells.get(case, {}).get("result", math.nan)
    lacking = old is not None and math.isnan(old)
    skipped = point.value is not None and math.isnan(point.value)
    if old == point.value or (skipped and case in cells):
        return "known"
    if not (lacking or replacing):
        raise BadInput(
            f"{point.where}: {point.name} is stored for this commit already, as {old}. "
            "--replace overwrites it."
        )
    low, high = point.quartiles or (None, None)
    cells[case] = {"result": point.value, "stats_q_25": low, "stats_q_75": high}
    return "new" if lacking else "replaced"


def _row(cells: _Cells, row: Mapping[str, Any], columns: list[str], point: Point) -> list[Any]:
    if any(len(case) != len(point.params) for case in cells):
        raise BadInput(f"{point.where}: {point.name} is stored with other parameters")
    axes = _axes([()] * len(point.params), list(cells))
    grid = [cells.get(case, {"result": math.nan}) for case in itertools.product(*axes)]
    filled = {name: [cell.get(name) for cell in grid] for name in filter(_per_cell, columns)}
    return [filled.get(name) or (axes if name == "params" else row.get(name)) for name in columns]


def _journal(result: Path, points: list[Point]) -> dict[Path, str]:
    """Return the journal with what an export carried of the cases that it lacks."""
    journal, entries, cases = Journal.beside(result), list[dict[str, Any]](), []
    carrying = [point for point in points if "case" in point.details]
    known = journal.read().cases if carrying else {}
    for point in carrying:
        own = {key: point.details[key] for key in JOURNAL_RECORDS if point.details.get(key)}
        try:
            records: Any = {
                key: convert(record, JOURNAL_RECORDS[key]) for key, record in own.items()
            }
        except ValidationError as error:
            raise BadInput(f"{point.where}: its details are damaged: {error}") from None
        if (name := str(records["case"].case)) not in known:
            entries += [{key: record} for key, record in own.items()]
            cases.append(name)
    if not entries:
        return {}
    old = journal.path.read_text().rstrip("\n") + "\n" if journal.path.exists() else ""
    lines = (
        json.dumps({"format": FORMAT, **entry}) + "\n" for entry in [*entries, {"stored": cases}]
    )
    return {journal.path: old + "".join(lines)}


def _write(files: Mapping[Path, str]) -> None:
    """Every file is whole on the disk before the first takes its place."""
    with ExitStack() as stack:
        for path, text in reversed([*files.items()]):  # The stack unwinds from the last.
            if not (path.is_file() and path.read_text() == text):
                stack.enter_context(replacement_for(path)).write_text(text)
