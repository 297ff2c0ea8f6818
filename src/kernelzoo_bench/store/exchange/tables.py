"""Tables: a long one with a row for each value, or the wide one of `triton.testing.perf_report`."""

import csv
import io
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from . import cells
from .points import MOST_ROWS, BadInput, Point, label, unlabelled

Value = TypeVar("Value")
Row = tuple[int, list[str]]

ROLES = {
    "commit": ("commit hash", "hash", "sha", "revision"),
    "name": ("benchmark",),
    "parameters": ("params",),
    "value": (),
    "unit": ("units",),
    "direction": ("better",),
    "date": ("commit date",),
    **dict.fromkeys(("machine", "environment", "version", "status", "q25", "q75", "details"), ()),
}
"""The columns of a long table, each with its other names."""
_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS = 30
_NO_VALUE = ("", "nan", "n/a", "na", "#n/a", "null", "none", "-")
_LINE_WITH_UNIT = re.compile(r"(.*\S)\s*\(([^()]*(?:\([^()]*\))?)\)")


@dataclass(frozen=True)
class TableOptions:
    columns: Sequence[tuple[str, str]] = ()
    """Each is a role, and the heading of a column that has it."""
    params: Sequence[str] = ()
    """The headings of columns that are parameters."""
    decimal: str | None = None
    wide: bool | None = None
    """Whether it is from `perf_report`. By default its header tells."""


@dataclass(frozen=True)
class _Table:
    path: Path
    header: list[str]
    rows: list[Row]
    options: TableOptions
    usual_mark: str | None = "."
    _readers: dict[int, Callable[[str], float]] = field(default_factory=dict)

    def where(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def column(self, heading: str) -> int:
        found = [n for n, own in enumerate(self.header) if _plain(own) == _plain(heading)]
        if len(found) != 1:
            count = "several columns" if found else "no column"
            raise BadInput(f"{self.path} has {count} {heading!r}; it has {', '.join(self.header)}")
        return found[0]

    def read(self, row: Row, column: int, reader: Callable[[str], Value]) -> Value:
        try:
            return reader(text := row[1][column])
        except (ValueError, RecursionError) as error:
            said = f"{self.header[column]} is {text[:80]!r}"
            raise BadInput(f"{self.where(row[0])}: {said}; {error}") from None

    def number(self, row: Row, column: int) -> float:
        """NaN where there is none."""
        if column not in self._readers:
            texts = (own[column] for _, own in self.rows)
            self._readers[column] = cells.number_reader(
                texts, self.usual_mark, self.options.decimal
            )
        empty = row[1][column].lower() in _NO_VALUE
        return math.nan if empty else self.read(row, column, self._readers[column])

    def parameter(self, row: Row, column: int) -> str:
        numeric = re.fullmatch(
            r"[-+]?\d[\d.,' \u00a0\u202f]*([eE][-+]?\d+)?", text := row[1][column]
        )
        return label(self.number(row, column) if numeric and not text.isdecimal() else text)


def read_table(path: Path, text: str, options: TableOptions, notes: list[str]) -> list[Point]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    named = {_plain(heading): role for role, heading in options.columns}
    wanted = {_plain(heading) for heading in options.params}

    def is_long(header: list[str]) -> bool:
        roles = {named.get(_plain(own)) or _role(own) for own in header}
        return {"name", "value"} <= roles

    def is_wide(header: list[str]) -> bool:
        lines = [own for own in header if _LINE_WITH_UNIT.fullmatch(own)]
        chosen = wanted and wanted < set(map(_plain, header))
        return bool(chosen and options.wide) or 0 < len(lines) < len([*filter(None, header)])

    if not options.wide and (table := _find(path, text, is_long, options)):
        return list(_long(table, notes))
    if options.wide is not False and (table := _find(path, text, is_wide, options)):
        return list(_wide(table))
    raise BadInput(
        f'{path} has no header with the columns "name" and "value" in its first {_MOST_TITLE_ROWS} '
        "lines. Name others with --column. For a perf_report whose headings have no unit, give "
        "--format perf-report, --unit, and --param for each of its x_names."
    )


def read_json_lines(path: Path, text: str, options: TableOptions, notes: list[str]) -> list[Point]:
    records = []
    for line, content in enumerate(text.split("\n"), 1):
        try:
            if content.strip():
                records.append((line, dict(json.loads(content).items())))
        except (ValueError, AttributeError, RecursionError):
            raise BadInput(f"{path}, line {line}: expected one JSON object") from None
    header = list(dict.fromkeys(key for _, record in records for key in record))

    def shown(value: object) -> str:
        if isinstance(value, str):
            return cells.as_text(value)
        return "" if value is None else json.dumps(value)

    rows = [(line, [shown(record.get(key)) for key in header]) for line, record in records]
    return list(_long(_Table(path, header, rows, options), notes))


def _plain(heading: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", heading.casefold()))


def _role(heading: str) -> str | None:
    return next(
        (role for role, others in ROLES.items() if _plain(heading) in (role, *others)), None
    )


def _find(
    path: Path, text: str, is_header: Callable[[list[str]], bool], options: TableOptions
) -> _Table | None:
    for separator in _SEPARATORS:
        rows = _rows(path, text, separator)
        for _, header in itertools.islice(rows, _MOST_TITLE_ROWS):
            if is_header(header):
                own = [_fitted(path, row, len(header)) for row in rows if row[1] != header]
                # Spreadsheets that write semicolons do so because their numbers have commas.
                return _Table(path, header, own, options, None if separator == ";" else ".")
    return None


def _rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for count, row in enumerate(reader):
            if count > MOST_ROWS + _MOST_TITLE_ROWS:
                raise BadInput(f"{path} has more rows than the limit of {MOST_ROWS:,}")
            if any(stripped := [cell.strip() for cell in row]):
                yield reader.line_num, stripped
    except csv.Error as error:
        raise BadInput(f"{path}, line {reader.line_num}: {error}") from None


def _fitted(path: Path, row: Row, width: int) -> Row:
    line, own = row
    if any(own[width:]):
        raise BadInput(
            f"{path}, line {line}: it has {len(own)} cells under {width} headings. "
            "A value with a comma in it needs quotes."
        )
    return line, (own + [""] * width)[:width]


def _long(table: _Table, notes: list[str]) -> Iterator[Point]:
    params = {table.header[n]: n for n in map(table.column, table.options.params)}
    roles: dict[str, list[int]] = {}
    for role, heading in table.options.columns:
        roles.setdefault(role, []).append(table.column(heading))
    taken = {*params.values(), *itertools.chain(*roles.values())}
    for number, heading in enumerate(table.header):
        if (
            number not in taken
            and (role := _role(heading) or "")
            and role not in dict(table.options.columns)
        ):
            if role in roles:
                raise BadInput(f"{table.path} has two columns for {role}; choose one with --column")
            roles[role] = [number]
            taken.add(number)
    if missing := sorted({"name", "value"} - roles.keys()):
        raise BadInput(f"{table.path} has no {missing[0]}; name its column with --column")
    if unused := [own for n, own in enumerate(table.header) if n not in taken and own]:
        notes.append(
            f"{table.path}: not used: {', '.join(unused)}. --param makes a parameter of one."
        )
    at = {role: own[0] for role, own in roles.items()}
    read_date = (
        cache(cells.date_reader(row[at["date"]] for _, row in table.rows)) if "date" in at else None
    )

    def point(row: Row) -> Point:
        def text(role: str) -> str:
            return ".".join(cells.from_text(row[1][n]) for n in roles.get(role, ()))

        def optional(role: str, reader: Callable[[str], Value] | None) -> Value | None:
            return table.read(row, at[role], reader) if reader and text(role) else None

        if not text("name").strip("."):
            raise BadInput(f"{table.where(row[0])}: it has no name")
        failed = "failed" in (text("value").lower(), optional("status", _status))
        low, high = (table.number(row, at[r]) if r in at else math.nan for r in ("q25", "q75"))
        return Point(
            table.where(row[0]),
            text("name"),
            (optional("parameters", _parameters) or {})
            | {name: table.parameter(row, number) for name, number in params.items()},
            None if failed else table.number(row, at["value"]),
            text("unit"),
            optional("direction", cells.is_higher_better),
            text("commit"),
            optional("date", read_date),
            text("machine"),
            text("environment"),
            text("version"),
            (low, high) if low <= high else None,
            optional("details", _object) or {},
        )

    return map(point, table.rows)


def _status(text: str) -> str:
    if text.lower() not in ("ok", "failed", "skipped"):
        raise ValueError("expected ok, failed or skipped")
    return text.lower()


def _object(text: str) -> Mapping[str, Any]:
    if not isinstance(found := json.loads(text), dict):
        raise ValueError("expected a JSON object")
    return found


def _parameters(text: str) -> dict[str, str]:
    if text.startswith("{"):
        return {name: label(value) for name, value in _object(text).items()}
    if "=" not in text:
        return {"case": label(cells.from_text(text))}
    before, *parts = re.split(r"(?:^|[,;\s]+)([^\s,;=]+)\s*=\s*", text)
    if before or len(set(parts[::2])) < len(parts[::2]):
        raise ValueError("expected NAME=VALUE pairs, as rows=512, dtype=bf16")
    return {name: label(unlabelled(own)) for name, own in zip(parts[::2], parts[1::2], strict=True)}


def _wide(table: _Table) -> Iterator[Point]:
    """It has a column for each of `x_names`, and then one for each line of the plot."""
    lines = {n: _LINE_WITH_UNIT.fullmatch(own) for n, own in enumerate(table.header) if own}
    xs = [*map(table.column, table.options.params)] or [n for n, own in lines.items() if not own]
    for row in table.rows:
        if not any(row[1][number] for number in lines if number not in xs):
            continue  # A remark under the table.
        params = {table.header[number]: table.parameter(row, number) for number in xs}
        for number, match in lines.items():
            if number not in xs:
                name, unit = match.groups() if match else (table.header[number], "")
                unit = unit.rpartition("(")[2].rstrip(")")  # A y label may be "Latency (ms)".
                own = params | {"provider": label(name)}
                yield Point(
                    table.where(row[0]), table.path.stem, own, table.number(row, number), unit
                )
