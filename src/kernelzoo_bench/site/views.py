"""Everything that the pages say about one track."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import geometric_mean

from ..regression.history import alarms
from ..regression.history.alarms import Alarm, Incident
from ..regression.history.health import Health, health
from ..regression.history.source import Source
from ..regression.history.tracks import Track
from ..report import tables
from ..report.origins import copies, earlier_peers
from ..schema.records import Measurement
from ..schema.timing_warnings import caveats, run_warnings
from ..schema.traces import Kernel, kernel_seconds
from ..store.digests import digest
from ..store.results import Result
from . import names
from .newest import newest_measurements
from .ops import Op, Row, ops_of
from .summaries import Summary, summarise

_LEAST_SHARE = 0.01
_FOLDED_FROM = 10
_RECENT_COMMITS = 10
_RECENT_RUNS = 30


@dataclass(frozen=True)
class Family:
    name: str
    ops: list[Op]
    summary: Summary
    results: list[Result]
    """Those that its newest results are from, newest first."""

    @property
    def judged(self) -> bool:
        return any(op.judged for op in self.ops)


@dataclass(frozen=True)
class Recent:
    result: Result
    previous: Result | None
    ratio: float | None
    """The geometric mean, over the op's cases, of its main metric over the one before."""
    copied_from: list[str]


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

    @property
    def configured(self) -> bool:
        return self.track.branch.name != self.source.unconfigured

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
    def gains(self) -> list[Incident]:
        """Those of the recent runs, the largest first."""
        recent = set(self.track.results.results[-_RECENT_RUNS:])
        return alarms.worst_first(
            incident
            for incident in self.incidents
            if incident.finding.outcome == "faster"
            and incident.lead.evidence != "merged"
            and self.shown_at(incident.lead) in recent
        )

    @cached_property
    def health(self) -> Health:
        return health(self.track, self.incidents, self.source)

    @cached_property
    def measurements(self) -> dict[str, Measurement]:
        return newest_measurements(self.track, self.ops.values())

    @cached_property
    def op_of(self) -> dict[str, Op]:
        return {name: op for op in self.ops.values() for name in op.rows}

    @cached_property
    def result_of(self) -> dict[str, Result]:
        return {result.commit: result for result in self.track.results.results}

    @cached_property
    def run_before(self) -> dict[str, str]:
        """For each measured commit of the branch's own line, the one measured before it."""
        line = [commit for commit in self.result_of if commit in self.track.branch.line]
        return {new: old for old, new in pairwise(line)}

    def key_of(self, result: Result) -> str:
        """Its commit. One that was measured again after an upgrade has a suffix the first time."""
        return result.commit + "-before" * (self.result_of[result.commit] is not result)

    @cached_property
    def upgrades(self) -> list[Incident]:
        """What the newest one did."""
        every = [own for own in self.incidents if own.finding.outcome == "upgrade"]
        return alarms.worst_first(own for own in every if own.span == every[0].span)

    def shown_at(self, alarm: Alarm) -> Result:
        """Return the first run that has a step. A bisection can blame a commit that has none."""
        if alarm.change and alarm.change.first_after.commit == alarm.commits[-1]:
            return alarm.change.first_after
        results = self.track.results.results
        later = results[self.track.branch.first_from(alarm.commits[-1], results) :]
        own = self.track.trends[alarm.series].series if alarm.series else {}
        return next((result for result in later if result in own), (later or results[-1:])[0])

    @cached_property
    def families(self) -> list[Family]:
        members = defaultdict(list)
        for op in self.ops.values():
            members[op.family].append(op)
        return [
            Family(name, ops, summarise(self.measured(*ops)), self.newest_results(*ops))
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

    def origins(self, op: Op | None = None) -> list[str]:
        """Say whose figures the newest results show. An op's table names its peers' commits."""
        if not op:
            newest = self.track.newest
            own = copies(newest.commit, newest.journal, newest.journal.cases)
            return [*own, *earlier_peers(self.measurements.values())]
        return [
            line
            for result in self.newest_results(op)
            for line in copies(
                result.commit, result.journal, [n for n, r in op.rows.items() if r.newest is result]
            )
        ]

    @property
    def caveats(self) -> list[str]:
        return caveats(self.measurements.values())

    def summary_of(self, op: Op) -> Summary:
        return summarise(self.measured(op))

    def newest_results(self, *ops: Op) -> list[Result]:
        found = {row.newest for op in ops for row in op.rows.values()}
        return sorted(found, key=lambda result: -self.track.branch.place[result.commit])

    @cached_property
    def traces(self) -> dict[str, tuple[Result, list[Kernel]]]:
        """Each case's newest."""
        return {
            name: (result, _folded(trace.kernels))
            for result in self.track.results.results
            for name, trace in result.journal.traces.items()
            if trace.kernels
        }

    def kernels(self, op: Op) -> list[tuple[Row, Result, list[Kernel]]]:
        return [(row, *self.traces[name]) for name, row in op.rows.items() if name in self.traces]

    def recent(self, op: Op) -> list[Recent]:
        """Newest first. Each is held against the last run that shares a case with it."""
        own = [result for result in self.track.results.results if result in op.results]
        main = [row.main for row in op.rows.values() if row.main and row.main.sign > 0]
        found = []
        for number in range(len(own) - 1, max(-1, len(own) - 1 - _RECENT_COMMITS), -1):
            result = own[number]
            trends = [trend for trend in main if trend.points.get(result, 0) > 0]
            earlier = (r for r in reversed(own[:number]) if any(r in t.points for t in trends))
            previous = next(earlier, None) if trends else None
            olds = [(t, t.points.get(previous, 0)) for t in trends if previous]
            ratios = [t.points[result] / old for t, old in olds if old > 1e-150 * t.points[result]]
            ratio = geometric_mean(ratios) if ratios else None
            copied = sorted({*filter(None, map(result.journal.copied_from, op.rows))})
            found.append(Recent(result, previous, ratio, copied))
        return found

    def measured(self, *ops: Op) -> list[Measurement]:
        return [self.measurements[n] for op in ops for n in op.rows if n in self.measurements]


def _folded(kernels: list[Kernel]) -> list[Kernel]:
    """A training step has dozens of short kernels of other libraries. They share a last row."""
    least = _LEAST_SHARE * kernel_seconds(kernels)
    short = [k for k in kernels if not k.binary and k.seconds is not None and k.seconds < least]
    if len(short) < _FOLDED_FROM:
        return kernels
    launches, seconds = sum(k.launches for k in short), kernel_seconds(short)
    rest = Kernel(f"{len(short)} others, each under {_LEAST_SHARE:.0%}", launches, seconds)
    return [*(kernel for kernel in kernels if kernel not in short), rest]


def views_of(tracks: list[Track], source: Source) -> list[View]:
    views = []
    several_branches = len({track.branch.name for track in tracks}) > 1
    for track in tracks:
        kin = [t for t in tracks if t.branch is track.branch and t.machine == track.machine]
        parts = [track.machine, *[track.environment] * (len(kin) > 1)]
        parts += [track.branch.name] * several_branches
        views.append(View(track, source, " · ".join(parts)))
    return views
