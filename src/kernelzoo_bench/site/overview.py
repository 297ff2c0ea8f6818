"""The front page's pictures of a track: trend lines, and a grid of cases by commits."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from ..regression.history.alarms import Alarm
from ..regression.history.trends import Trend
from ..store.results import Result
from .chains import chained
from .ops import Op, Row
from .views import View

_LINE_RUNS = 60
_WIDTH, _HEIGHT, _PADDING = 110, 26, 3
# A line spans at least this, so that noise looks flat.
_LEAST_SPAN = 0.1
_GRID_RUNS, _GRID_ROWS = 24, 60
_SHADES = (0.05, 0.15)
_GRAVEST = (
    "failing",
    "slower",
    "recovered",
    "accepted",
    "upgrade",
    "faster",
    "undecided",
    "environment",
)


@dataclass(frozen=True)
class TrendLine:
    points: list[tuple[float, float]]
    """Within a box of 110 by 26."""
    ratio: float
    """Of the last over the first."""
    since: Result


@dataclass(frozen=True)
class Cell:
    shade: str
    """Classes for the page's style sheet."""
    ratio: float | None = None
    alarm: Alarm | None = None


@dataclass(frozen=True)
class Grid:
    results: list[Result]
    rows: list[tuple[Op, Row, list[Cell | None]]]
    """None where a case was not measured."""
    left_out: int


def trend_line(view: View, ops: Iterable[Op]) -> TrendLine | None:
    """It is of the main metric, with the worse way up."""
    mains = [row.main for op in ops for row in op.rows.values() if row.main]
    trends = [t for t in mains if t.definition.is_time] or [t for t in mains if t.sign > 0]
    line = chained(trends, lambda result: view.track.branch.place[result.commit])
    recent = list(line.items())[-_LINE_RUNS:]
    if not any(len(trend.points) > 1 for trend in trends) or len(recent) < 2:
        return None
    logs = [math.log(value) for _, value in recent]
    middle, span = (max(logs) + min(logs)) / 2, max(max(logs) - min(logs), _LEAST_SPAN)
    points = [
        (
            round(_PADDING + n * (_WIDTH - 2 * _PADDING) / (len(logs) - 1), 1),
            round(_HEIGHT / 2 - (own - middle) / span * (_HEIGHT - 2 * _PADDING), 1),
        )
        for n, own in enumerate(logs)
    ]
    return TrendLine(points, recent[-1][1] / recent[0][1], recent[0][0])


def grid(view: View) -> Grid:
    """If there are too many cases, those that changed most are kept."""
    track = view.track
    results = [r for r in track.results.results if r.commit in track.branch.line][-_GRID_RUNS:]
    alarms: dict[tuple[str, Result], list[Alarm]] = defaultdict(list)
    for alarm in view.alarms:
        if alarm.effect.outcome in _GRAVEST and alarm.evidence != "merged":
            alarms[alarm.effect.case, view.shown_at(alarm)].append(alarm)
    rows = [
        (op, row, cells)
        for op in view.ops.values()
        for row in op.rows.values()
        if row.main and any(cells := _cells(row, row.main, results, alarms))
    ]

    def interest(number: int) -> tuple[float, ...]:
        cells = [cell for cell in rows[number][2] if cell]
        ranks = [
            (_GRAVEST.index(c.alarm.effect.outcome), -c.alarm.weight) for c in cells if c.alarm
        ]
        return *min(ranks, default=(len(_GRAVEST), 0)), -len(cells)

    kept = sorted(sorted(range(len(rows)), key=interest)[:_GRID_ROWS])
    used = [n for n in range(len(results)) if any(rows[number][2][n] for number in kept)]
    shown = [(op, row, [cells[n] for n in used]) for op, row, cells in (rows[k] for k in kept)]
    return Grid([results[n] for n in used], shown, len(rows) - len(kept))


def _cells(
    row: Row, trend: Trend, results: list[Result], alarms: dict[tuple[str, Result], list[Alarm]]
) -> list[Cell | None]:
    recent = list(trend.points.items())[-_GRID_RUNS - 1 :]
    ratios = {result: new / old for (_, old), (result, new) in pairwise(recent) if old > 0 < new}
    cells: list[Cell | None] = []
    for result in results:
        if own := alarms.get((row.name, result)):
            alarm = min(own, key=lambda a: (_GRAVEST.index(a.effect.outcome), -a.weight))
            ratio = alarm.effect.first_ratio or alarm.effect.ratio
            depth = sum(not ratio or abs(math.log(ratio)) >= least for least in _SHADES)
            cells.append(Cell(f"{alarm.effect.outcome} d{depth}", ratio, alarm))
        elif result in trend.series:
            cells.append(
                Cell("ran" if result in trend.values else "failing d2", ratios.get(result))
            )
        else:
            cells.append(None)
    return cells
