"""The newest results of benchmarks that have no journal, such as stock asv's."""

from ..report.tables import Table
from ..schema import units
from .ops import METRIC_TITLES, Row


def table(title: str, rows: list[Row]) -> Table:
    cells = [_cells(row) for row in rows]
    header = list(dict.fromkeys(name for row in rows for name in row.params))
    header += dict.fromkeys(name for own in cells for name in own if name not in header)
    return Table(title, header, [[own.get(name, "") for name in header] for own in cells], [])


def _cells(row: Row) -> dict[str, str]:
    cells = dict(row.params)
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
