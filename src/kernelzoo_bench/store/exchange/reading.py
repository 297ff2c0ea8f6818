"""From files to points that each have a commit, a date, a machine, a unit and a direction."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from statistics import median

from ..git import Repository
from ..results import IMPORTED
from ..traits import UNKNOWN_DIRECTION
from . import cells, reports, tables
from .points import MOST_FILE_BYTES, MOST_ROWS, BadInput, Point

FORMATS = (*reports.FORMATS, "perf-report", "table")


@dataclass(frozen=True)
class ImportOptions:
    """A commit, machine or environment here replaces the files' own. The rest fills their gaps."""

    this_machine: Callable[[], str]
    kind: str | None = None
    commit: str = ""
    machine: str = ""
    environment: str = ""
    date_ms: float | None = None
    unit: str = ""
    higher_is_better: bool | None = None
    take_median: bool = False
    table: tables.TableOptions = field(default_factory=tables.TableOptions)


def read_points(
    paths: Sequence[Path], options: ImportOptions, repository: Repository, notes: list[str]
) -> list[Point]:
    points: list[Point] = []
    for path in paths:
        if not (own := _read(path, options, notes)):
            raise BadInput(f"{path} holds no results")
        points += own
        if len(points) > MOST_ROWS:
            raise BadInput(f"{path} brings the values to more than the limit of {MOST_ROWS:,}")
    for role in ("commit", "machine"):
        if getattr(options, role) and len({getattr(point, role) for point in points} - {""}) > 1:
            raise BadInput(f"--{role} is given, and the files name several {role}s themselves")
    locate = cache(lambda revision: _locate(repository, revision))
    return _without_repeats([_completed(point, options, locate) for point in points], options)


def _read(path: Path, options: ImportOptions, notes: list[str]) -> list[Point]:
    if not path.is_file():
        raise BadInput(f"{path} is not a file")
    if (size := path.stat().st_size) > MOST_FILE_BYTES:
        raise BadInput(f"{path} has {size >> 20} MiB, and the limit is {MOST_FILE_BYTES >> 20} MiB")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(
            f'{path}, line {line}: it is not UTF-8 text; save it as "CSV UTF-8"'
        ) from None
    table = replace(
        options.table, wide={"perf-report": True, "table": False}.get(options.kind or "")
    )
    is_json = text.lstrip().startswith("{")
    if is_json and (options.kind == "table" or path.suffix.lower() in (".jsonl", ".ndjson")):
        return tables.read_json_lines(path, text, table, notes)
    if not (is_json or options.kind in reports.FORMATS):
        return tables.read_table(path, text, table, notes)
    try:
        report = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        where = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise BadInput(f"{path}{where}: not JSON. For JSON Lines, give --format table.") from None
    return reports.read_report(path, report, options.kind, notes)


def _locate(repository: Repository, revision: str) -> tuple[str, float | None]:
    if commit := repository.find(revision):
        return commit, 1000 * int(
            repository.git("show", "-s", "--no-show-signature", "--format=%ct", commit)
        )
    return revision.lower(), None


def _completed(
    point: Point, options: ImportOptions, locate: Callable[[str], tuple[str, float | None]]
) -> Point:
    def bad(problem: str) -> BadInput:
        return BadInput(f"{point.where}: {problem}")

    if not (revision := options.commit or point.commit):
        raise bad("it names no commit, or that of a changed working tree; give --commit")
    commit, date_ms = locate(revision)
    if not re.fullmatch("[0-9a-f]{7,64}", commit):
        raise bad(f"the commit {revision[:80]!r} is neither in the repository nor a hash")
    if (
        date_ms := next(
            (d for d in (date_ms, point.date_ms, options.date_ms) if d is not None), None
        )
    ) is None:
        raise bad(f"the repository lacks {commit[:8]}, so it needs a date column or --date")
    # An export's units are asv's already, and may be empty.
    exported = bool(point.details)
    unit, scale = (point.unit, 1.0) if exported else cells.base_unit(point.unit or options.unit)
    if not (unit or exported):
        raise bad("it has no unit; add a unit column, or give --unit")
    directions = (point.higher_is_better, options.higher_is_better, cells.direction_of(unit))
    higher = next((own for own in directions if own is not None), None)
    if higher is None and not point.details.get("traits", {}).get(UNKNOWN_DIRECTION):
        raise bad(f"is more or less {unit} better? Add a direction column, or give --direction")
    machine = options.machine or point.machine or options.this_machine()
    environment = options.environment or point.environment or IMPORTED
    return replace(
        point,
        commit=commit,
        date_ms=date_ms,
        machine=_as_a_name(machine, bad),
        environment=_as_a_name(environment, bad),
        value=None if point.value is None else _scaled(point.value, scale),
        quartiles=point.quartiles
        and (_scaled(point.quartiles[0], scale), _scaled(point.quartiles[1], scale)),
        unit=unit,
        higher_is_better=higher,
    )


def _scaled(value: float, scale: float) -> float:
    """So that 0.3 ms and 300 µs come out as one number."""
    return value if scale == 1 else float(f"{value * scale:.15g}")


def _as_a_name(text: str, bad: Callable[[str], BadInput]) -> str:
    """It names a file or a folder."""
    name = "-".join(re.findall(r"[\w.+=,@-]+", text)).lstrip(".-")
    if not 0 < len(name.encode()) <= 200:
        raise bad(f"{text[:80]!r} cannot name a machine or an environment")
    return name


def _without_repeats(points: list[Point], options: ImportOptions) -> list[Point]:
    groups = defaultdict(list)
    for point in points:
        place = point.machine, point.environment, point.commit
        groups[place, point.name, frozenset(point.params.items())].append(point)
    found = []
    for first, *others in groups.values():
        other = next((own for own in others if repr(own.value) != repr(first.value)), None)
        if other and not options.take_median:
            raise BadInput(
                f"{other.where}: {first.name} has another value for the same commit and parameters "
                f"({first.where}). Tell them apart with --param, or give --median for repeats."
            )
        values = [own.value for own in (first, *others) if own.value is not None]
        values = [value for value in values if not math.isnan(value)]
        found.append(
            replace(first, value=median(values), quartiles=None) if other and values else first
        )
    return found
