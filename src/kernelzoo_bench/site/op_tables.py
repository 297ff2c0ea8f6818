"""An op's newest results, in tables narrow enough for a laptop."""

from collections import defaultdict
from dataclasses import dataclass

from ..report import tables
from ..report.markup import plain
from ..schema import derive, units
from ..schema.records import EAGER, Measurement
from .ops import METRIC_TITLES, Op, Row
from .views import View


@dataclass(frozen=True)
class OpTable:
    title: str
    header: list[str]
    rows: list[tuple[Row, list[str]]]
    notes: list[str]


def op_tables(view: View, op: Op) -> list[OpTable]:
    found = []
    by_axes = defaultdict(list)  # A case that has gained an axis has other parameters.
    for measurement in view.measured(op):
        by_axes[tuple(measurement.case.params)].append(measurement)
    for own in by_axes.values():
        found += _of_cases(op, own)
    if others := [row for row in op.rows.values() if not row.measured]:
        cells = [_plain_cells(row) for row in others]
        header = list(dict.fromkeys(name for own in cells for name in own))
        rows = [[own.get(name, "") for name in header] for own in cells]
        found.append(OpTable("", header, list(zip(others, rows, strict=True)), []))
    return found


def _of_cases(op: Op, measurements: list[Measurement]) -> list[OpTable]:
    """Ours come first, and the other implementations' in a table of their own."""
    (table,), timed = tables.tables(measurements), [m for m in measurements if m.status == "ok"]
    others = (EAGER, *(peer for measurement in timed for peer in derive.peers(measurement)))
    theirs = {f"{name} {unit}" for name in others for unit in ("µs", "MiB")}
    columns = list(enumerate(table.header))[len(measurements[0].case.params) :]
    rows = [op.rows[str(measurement.case)] for measurement in timed]

    def part(title: str, kept: list[tuple[int, str]], notes: list[str]) -> OpTable:
        cells = [[row[number] for number, _ in kept] for row in table.rows]
        return OpTable(
            title, [name for _, name in kept], list(zip(rows, cells, strict=True)), notes
        )

    ours = part("", [own for own in columns if own[1] not in theirs], [])
    if "vs peer" in ours.header:
        ours.header.insert(at := ours.header.index("vs peer") + 1, "fastest peer")
        for (_, cells), measurement in zip(ours.rows, timed, strict=True):
            cells.insert(at, derive.fastest_peer(measurement) or "")
    beside = columns[:1] + [own for own in columns if own[1] in theirs]
    return [ours, part("Beside the others" if timed else "", beside, [*map(plain, table.notes)])]


def _plain_cells(row: Row) -> dict[str, str]:
    cells = {}
    for metric, trends in row.metrics.items():
        trend = trends[-1]
        newest = next(reversed(trend.series.values()))
        text = "failed" if newest is None else units.quantity(newest, trend.traits.get("unit", ""))
        cells[METRIC_TITLES.get(metric, metric).lower() or "newest"] = text
        if not metric:
            noise = trend.levels.noise
            cells["noise"] = f"±{noise:.1%}" if noise else ""
            cells["runs"] = str(len(trend.points))
    return cells
