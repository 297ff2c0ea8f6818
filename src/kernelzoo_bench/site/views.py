"""Everything that the pages say about one track."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import geometric_mean

from ..regression.history import alarms
from ..regression.history.alarms import Alarm, Incident
from ..regression.history.health import Health, health
from ..regression.history.source import Source
from ..regression.history.tracks import Track
from ..report import tables
from ..report.tables import Table
from ..schema.records import Measurement
from ..schema.timing_warnings import run_warnings
from ..schema.traces import Kernel
from ..store.digests import digest
from ..store.results import Result
from . import names, plain_tables
from .ops import LATENCY, Op, Row, ops_of
from .summaries import Summary, newest_measurements, summarise

_RECENT_COMMITS = 10


@dataclass(frozen=True)
class Family:
    name: str
    ops: list[Op]
    summary: Summary
    results: list[Result]
    """Those that its newest results are from, newest first."""


@dataclass(frozen=True)
class Recent:
    result: Result
    previous: Result | None
    ratio: float | None
    """The geometric mean, over the op's cases, of its main metric over the one before."""


@dataclass(frozen=True, eq=False)
class View:
    track: Track
    source: Source
    title: str
    """No more than tells it from the other tracks."""

    def is_kin(self, other: "View") -> bool:
        """Whether it is this machine and environment, on another branch."""
        own, theirs = ((view.track.machine, view.track.environment) for view in (self, other))
        return own == theirs and other is not self

    @cached_property
    def id(self) -> str:
        track = self.track
        own = digest(track.branch.name, track.machine, track.environment)[:6]
        return f"{names.slug(track.machine)}-{own}"

    @cached_property
    def ops(self) -> dict[str, Op]:
        return ops_of(self.track)

    @cached_property
    def alarms(self) -> list[Alarm]:
        return alarms.find_alarms(self.track, self.source.waivers)

    @cached_property
    def incidents(self) -> list[Incident]:
        return alarms.incidents(self.alarms, self.track)

    @cached_property
    def health(self) -> Health:
        return health(self.track, self.incidents, self.source)

    @cached_property
    def measurements(self) -> dict[str, Measurement]:
        return newest_measurements(self.ops.values())

    @cached_property
    def op_of(self) -> dict[str, Op]:
        return {name: op for op in self.ops.values() for name in op.rows}

    @cached_property
    def families(self) -> list[Family]:
        members = defaultdict(list)
        for op in self.ops.values():
            members[op.family].append(op)
        return [
            Family(name, ops, summarise(self._own(*ops)), self.newest_results(*ops))
            for name, ops in members.items()
        ]

    @property
    def conditions(self) -> str:
        newest = self.track.newest
        run = newest.journal.conditions
        return tables.describe(run) if run else newest.environment

    def warnings(self, op: Op | None = None) -> list[str]:
        """Return the reasons to distrust the newest run, or the runs of an op's newest results."""
        found = []
        for result in self.newest_results(op) if op else [self.track.newest]:
            journal = result.journal
            own = [m for name, m in journal.cases.items() if not op or name in op.rows]
            found += run_warnings(journal.conditions, own) if journal.conditions else []
        return list(dict.fromkeys(found))

    def summary_of(self, op: Op) -> Summary:
        return summarise(self._own(op))

    def newest_results(self, *ops: Op) -> list[Result]:
        found = {_newest(row) for op in ops for row in op.rows.values()}
        return sorted(found, key=lambda result: -self.track.branch.place[result.commit])

    def tables(self, op: Op) -> list[tuple[Table, list[str]]]:
        """Return the newest results, and the case that each line of a table is of."""
        found = []
        by_axes = defaultdict(list)  # A case that has gained an axis needs other columns.
        for measurement in self._own(op):
            by_axes[tuple(measurement.case.params)].append(measurement)
        for own in by_axes.values():
            found += [
                (t, [str(m.case) for m in own if m.status == "ok"]) for t in tables.tables(own)
            ]
        if plain := [row for row in op.rows.values() if not row.measured]:
            found.append((plain_tables.table(op.name, plain), [row.name for row in plain]))
        return [(replace(table, title=""), cases) for table, cases in found]

    def kernels(self, op: Op) -> list[tuple[Row, Result, list[Kernel]]]:
        """Return each case's newest trace."""
        found = []
        for row in op.rows.values():
            for result in reversed(self.track.results.results) if row.measured else ():
                if (trace := result.journal.traces.get(row.name)) and trace.kernels:
                    found.append((row, result, trace.kernels))
                    break
        return found

    def recent(self, op: Op) -> list[Recent]:
        """Newest first."""
        own = [result for result in self.track.results.results if result in op.results]
        own = own[-_RECENT_COMMITS - 1 :]
        main = [
            r for row in op.rows.values() for f in (LATENCY, "") for r in row.metrics.get(f, ())
        ]
        found = []
        for previous, result in zip([None, *own], own, strict=False):
            pairs = [
                (r.series.get(previous), r.series.get(result))
                for r in main
                if previous and r.sign > 0
            ]
            ratios = [new / old for old, new in pairs if old and new and 0 < new / old < 1e300]
            found.append(Recent(result, previous, geometric_mean(ratios) if ratios else None))
        return found[::-1][:_RECENT_COMMITS]

    def _own(self, *ops: Op) -> list[Measurement]:
        return [self.measurements[n] for op in ops for n in op.rows if n in self.measurements]


def views_of(tracks: list[Track], source: Source) -> list[View]:
    views = []
    several_branches = len({track.branch.name for track in tracks}) > 1
    for track in tracks:
        kin = [t for t in tracks if t.branch is track.branch and t.machine == track.machine]
        parts = [track.machine, *[track.environment] * (len(kin) > 1)]
        parts += [track.branch.name] * several_branches
        views.append(View(track, source, " · ".join(parts)))
    return views


def _newest(row: Row) -> Result:
    return row.measured or next(reversed(next(iter(row.metrics.values()))[-1].series))
