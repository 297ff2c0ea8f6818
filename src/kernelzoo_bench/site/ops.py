"""A track's series, grouped as a reader looks for them: by family, op, case and metric."""

import ast
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..regression.history.tracks import Track
from ..regression.history.trends import Trend
from ..schema import derive
from ..schema.metrics import DEVICE_TIME, METRICS
from ..schema.records import NOT_REQUESTED
from ..store.results import Result

LATENCY = str(DEVICE_TIME.benchmark)
METRIC_TITLES = {metric.benchmark: metric.title for metric in METRICS if metric.benchmark}


@dataclass
class Row:
    """A kernel's case, or a plain asv benchmark at one set of parameters."""

    name: str
    params: dict[str, str]
    metrics: dict[str, list[Trend]] = field(default_factory=lambda: defaultdict(list))
    """One reading for each version of the benchmark, with the one last measured at the end."""
    measured: Result | None = None
    """The newest result whose journal has the case."""

    @property
    def newest(self) -> Result:
        return self.measured or next(reversed(next(iter(self.metrics.values()))[-1].series))

    @property
    def main(self) -> Trend | None:
        """Its latency, or a plain benchmark's value, in the newest version."""
        own = self.metrics.get(LATENCY) or self.metrics.get("")
        return own[-1] if own else None


@dataclass
class Op:
    """A class of benchmarks, or a module's functions."""

    name: str
    called: str = ""
    """The function that users call."""
    rows: dict[str, Row] = field(default_factory=dict)

    @property
    def family(self) -> str:
        return self.name.partition(".")[0].removeprefix("bench_")

    @property
    def title(self) -> str:
        return self.name.partition(".")[2] or self.name

    @property
    def judged(self) -> bool:
        return any(row.main and row.main.long_enough for row in self.rows.values())

    def label(self, row: Row) -> str:
        """Name only what tells a case from the others."""
        own = [f"{name} {value}" for name, value in row.params.items() if name in self._varying]
        return ", ".join(own).removeprefix("benchmark ") or row.name

    @property
    def constants(self) -> str:
        """The parameters that all of its cases share, and their labels leave out."""
        params = next(iter(self.rows.values())).params.items()
        return ", ".join(f"{n} {v}" for n, v in params if n not in (*self._varying, "benchmark"))

    @cached_property
    def _varying(self) -> set[str]:
        first, *others = self.rows.values()
        return {name for row in others for name, _ in row.params.items() ^ first.params.items()}

    @cached_property
    def trends(self) -> list[Trend]:
        return [r for row in self.rows.values() for own in row.metrics.values() for r in own]

    @cached_property
    def results(self) -> set[Result]:
        journalled = {row.measured for row in self.rows.values() if row.measured}
        return journalled.union(*(trend.series for trend in self.trends))


def ops_of(track: Track) -> dict[str, Op]:
    ops: dict[str, Op] = {}

    def row_of(op: str, name: str, params: dict[str, str]) -> Row:
        called = track.results.benchmarks.get(f"{op}.time_call", {}).get("op_name", "")
        return ops.setdefault(op, Op(op, called)).rows.setdefault(name, Row(name, params))

    # The journals first: they have a class's cases in the order that it declares them.
    for result in reversed(track.results.results):
        for name, measurement in result.journal.cases.items():
            known = ops.get(measurement.case.suite)
            if (known and name in known.rows) or measurement.reason == NOT_REQUESTED:
                continue
            if not derive.is_sound(measurement):
                result.complain(
                    f"{result.path}: its journal's measurements of {name} make no sense"
                )
            else:
                params = {key: str(value) for key, value in measurement.case.params.items()}
                row_of(measurement.case.suite, name, params).measured = result
    place = track.branch.place
    trends = track.trends.values()
    for trend in sorted(trends, key=lambda r: place[next(reversed(r.series)).commit]):
        key, traits = trend.key, trend.traits
        op, _, method = key.benchmark.rpartition(".")
        params = _params(key.params, traits)
        if traits.get("kernel_case"):
            row_of(op, key.case, params).metrics[method].append(trend)
        else:
            row_of(op or method, key.name, {"benchmark": method, **params}).metrics[""].append(
                trend
            )
    for own in ops.values():
        own.rows = dict(sorted(own.rows.items(), key=_declared_order(own, track)))
    return dict(sorted(ops.items()))


def _params(texts: tuple[str, ...], traits: Any) -> dict[str, str]:
    names = traits.get("param_names", [])
    if len(names) != len(texts):
        names = [f"param{number}" for number in range(1, len(texts) + 1)]
    return dict(zip(names, map(_unquoted, texts), strict=True))


def _unquoted(text: str) -> str:
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if text[:1] in "'\"" and isinstance(value := ast.literal_eval(text), str):
            return value
    return text


def _declared_order(op: Op, track: Track) -> Any:
    """Partial runs leave the cases in any order, and benchmarks.json has the right one."""
    traits = track.results.benchmarks.get(f"{op.name}.{LATENCY}", {})
    axes = [list(map(_unquoted, axis)) for axis in traits.get("params", [])]

    def order(item: tuple[str, Row]) -> list[int]:
        pairs = zip(axes, item[1].params.values(), strict=False)
        return [axis.index(value) if value in axis else len(axis) for axis, value in pairs]

    return order
