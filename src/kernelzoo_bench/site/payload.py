"""The data that the charts and the comparison read.

They are scripts, since a page that is opened from a file may load those but may fetch nothing.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import Any

from ..regression.history.alarms import Alarm, is_secondary
from ..regression.history.evidence import Level
from ..regression.history.steps import absence
from ..regression.history.trends import Trend
from ..schema import derive
from ..schema.metrics import DEVICE_TIME, OTHER_TIMES
from ..schema.records import OURS, Measurement
from ..store.digests import digest
from ..store.results import Result, SeriesId
from . import verdicts
from .ops import METRIC_TITLES, Op, Row
from .packing import packed
from .views import View

_SAMPLES = {m.benchmark: m.samples for m in (DEVICE_TIME, *OTHER_TIMES) if m.samples}
_DEFAULTS: list[tuple[str, Any]] = [("noise", None), ("steps", [])]


def script(view: View, key: str, data: object) -> str:
    """Data name commits by number. The edition tells the numbering, as a cache may mix files."""
    edition = digest(*(result.path.name for result in view.track.results.results))[:8]
    text = json.dumps([key, packed(data), edition], separators=(",", ":"))
    return f"// Generated from the stored results. Do not edit.\nkernelzooData(...{text});\n"


def commits(view: View) -> list[list[Any]]:
    """Oldest first. Other data name a commit by its index here."""
    subjects = view.track.branch.subjects
    return [
        [view.key_of(result), round(result.date_ms), subjects[result.commit], result.environment]
        for result in view.track.results.results
    ]


class OpData:
    """A list of values follows the op's commits, with null for none and false for a failure.

    Cases share their metrics' descriptions, and a version leaves out an empty `noise` or `steps`.
    `kernelzooData` in common.js puts both back.
    """

    def __init__(self, view: View, kin: list[View]) -> None:
        """`kin` are the same machine and environment on other branches."""
        self._view, self._kin = view, kin
        self._alarms: dict[SeriesId | None, list[Alarm]] = defaultdict(list)
        self._index = {result: n for n, result in enumerate(view.track.results.results)}
        self._marks: dict[SeriesId | None, list[Any]] = defaultdict(list)
        for alarm in view.alarms:
            self._marks[alarm.series].append((alarm.effect, view.shown_at(alarm)))
            self._alarms[alarm.series].append(alarm)
        for change in view.track.changes:
            if change.series and is_secondary(view.track.trends[change.series]):
                self._marks[change.series].append((change, change.first_after))

    def of(self, op: Op) -> dict[str, Any]:
        # A run in which a case had lost its op has no value, and is a point all the same.
        marked = (r for own in op.trends for _, r in self._marks.get(own.key, ()))
        results = sorted({*op.results, *marked}, key=self._index.__getitem__)
        kernels: dict[str, int] = {}
        metrics: dict[str, int] = {}
        cases = [self._case(op, row, results, kernels, metrics) for row in op.rows.values()]
        return {
            "called": op.called,
            "commits": [self._index[result] for result in results],
            "cases": cases,
            "metrics": [*map(json.loads, metrics)],
            "kernels": [*map(json.loads, kernels)],
            "bandwidth": max(map(_least_bandwidth, self._view.measurements.values()), default=0),
        }

    def _case(
        self,
        op: Op,
        row: Row,
        results: list[Result],
        kernels: dict[str, int],
        metrics: dict[str, int],
    ) -> dict[str, Any]:
        order = [*METRIC_TITLES, *row.metrics]
        case: dict[str, Any] = {
            "name": row.name,
            "label": op.label(row),
            "params": list(row.params.items()),
            "figures": [
                self._metric(metric, row, results, metrics)
                for metric in sorted(row.metrics, key=order.index)
            ],
        }
        if row.main and not self._view.track.results.is_current(row.main.key):
            case["retired"] = True
        if row.measured:
            case["cards"] = _changes([_card(result, row.name) for result in results])
            case["code"] = _changes([_code(result, row.name, kernels) for result in results])
            measurement = self._view.measurements[row.name]
            if measurement.status == "ok":
                case["newest"] = {"commit": self._index[row.measured], **_newest(measurement)}
        return case

    def _metric(
        self, metric: str, row: Row, results: list[Result], metrics: dict[str, int]
    ) -> dict[str, Any]:
        newest = row.metrics[metric][-1]
        unit = newest.traits.get("unit", "")
        plain = {"seconds": "Time", "bytes": "Memory"}.get(unit, "Value")
        description = {
            "key": metric or "value",
            "title": METRIC_TITLES.get(metric, metric) or plain,
            "unit": "" if unit == "unit" else unit,
            "sign": newest.sign,
            "derived": newest.derived,
        }
        return {
            "metric": metrics.setdefault(json.dumps(description), len(metrics)),
            "versions": [self._version(metric, row, r, results) for r in row.metrics[metric]],
        }

    def _version(
        self, metric: str, row: Row, trend: Trend, results: list[Result]
    ) -> dict[str, Any]:
        track, levels = self._view.track, trend.levels
        staircase, number = track.staircases[trend.key], {r: n for n, r in enumerate(results)}
        at = [number[result] for result in trend.points]
        version: dict[str, Any] = {
            "version": trend.key.version,
            "values": list(self._values(trend, results)),
            "noise": _short(levels.noise),
            "levels": [
                [number[own.results[0]], number[_last(own, trend)], _short(own.value)]
                for own in staircase.levels
            ],
            "steps": [
                {
                    "at": number[result],
                    "outcome": mark.outcome,
                    "ratio": _short(getattr(mark, "first_ratio", None) or mark.ratio),
                    "causes": [cause.text for cause in mark.causes],
                }
                for mark, result in self._marks.get(trend.key, ())
                if result in number
            ],
        }
        if trend.merged:
            version["merged"] = [number[result] for result in trend.merged]
        if not trend.derived:
            table = verdicts.own_verdicts(staircase, track, self._alarms.get(trend.key, []))
            version["verdicts"] = {self._view.id: table} | {
                other.id: verdicts.verdicts_across(staircase, other.track.staircases[trend.key])
                for other in self._kin
                if trend.key in other.track.staircases
            }
        if levels.noise is None and metric in _SAMPLES:
            quartiles = {n: results[n].journal.cases.get(row.name) for n in at}
            version["quartiles"] = [
                [n, own[0], own[-1]]
                for n, m in quartiles.items()
                if m and OURS in m.timings and (own := _SAMPLES[metric](m))
            ]
        return {key: own for key, own in version.items() if (key, own) not in _DEFAULTS}

    def _values(self, trend: Trend, results: list[Result]) -> Iterator[float | bool | None]:
        has_run = False
        for result in results:
            if (value := trend.series.get(result)) is not None:
                has_run = True
                yield _short(value)
            else:
                gone = absence(trend.key, result, self._view.track.results, has_run)
                yield False if gone and gone[0] == "failing" else None


def _last(level: Level, trend: Trend) -> Result:
    """A level lasts through the copies of its last run."""
    end = level.results[-1]
    return next((copy for copy in reversed(trend.copies) if trend.copies[copy] is end), end)


def _short(value: float | None) -> float | None:
    """A count of bytes stays exact."""
    if value is None or abs(value) == float("inf"):
        return None
    return int(value) if abs(value) < 2**53 and value == int(value) else float(f"{value:.5g}")


def _changes(values: list[Any]) -> list[list[Any]]:
    """Keep each value that differs from the one before, with its index."""
    return [[n, value] for n, value in enumerate(values) if not n or value != values[n - 1]]


def _card(result: Result, case: str) -> str | None:
    """Say where a case's figures come from."""
    run, measured = result.journal.measured_under.get(case), result.journal.cases.get(case)
    facts = [f"card {run.card_id}, driver {run.driver}"] if run and run.card_id else []
    if run and run.copied_from:
        facts.append(f"the figures of {run.copied_from}, which has the same package")
    if measured and measured.peers_from:
        facts.append(f"peers from {measured.peers_from}")
    return ", ".join(facts) or None


def _code(result: Result, case: str, kernels: dict[str, int]) -> list[list[int]] | None:
    """Cases and commits share most kernels, so each is a number in `kernels`, with its launches."""
    trace = result.journal.traces.get(case)
    if trace is None or trace.status != "ok":
        return None
    texts = (
        json.dumps({"name": k.name, **(vars(k.binary) if k.binary else {})}) for k in trace.kernels
    )
    pairs = zip(texts, trace.kernels, strict=True)
    return [[kernels.setdefault(text, len(kernels)), kernel.launches] for text, kernel in pairs]


def _newest(measurement: Measurement) -> dict[str, Any]:
    timings = derive.all_timings(measurement)
    return {
        "bytes": measurement.bytes_moved,
        "flops": measurement.flops,
        "floor": measurement.floor_seconds,
        "seconds": [[n, _short(median(t.latency_seconds))] for n, t in timings.items()],
    }


def _least_bandwidth(measurement: Measurement) -> float:
    """It is the card's own where bytes set the floor, and less where FLOPs do."""
    floor = measurement.floor_seconds
    return measurement.bytes_moved / floor if floor else 0
