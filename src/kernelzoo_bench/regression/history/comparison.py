"""`asv compare`: the verdict on each series between two commits of one machine."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ...schema.comparisons import Cause
from ...schema.metrics import COMPILED_CODE, HOST_COST, tracked_by
from ...schema.records import Status
from ...store.results import Result, Results, SeriesId
from .. import causes, findings
from ..findings import Effect, Finding
from ..verdict import by_status
from . import tracks
from .alarms import WORSENINGS, Alarm, find_alarms, is_secondary, overruled
from .branches import Branch, Span
from .source import Source
from .steps import EVERYTHING_FAILED, absence, all_failed
from .tracks import Track
from .trends import Trend

OUTCOMES = (
    *("failing", "slower", "undecided", "accepted", "retired", "faster", "fixed"),
    *("environment", "unchanged", "skipped", "not compared"),
)
"""A case has the first of these that any of its metrics has."""
_NOT_JUDGED = ("skipped", "not compared", "fixed", "retired")


@dataclass(frozen=True)
class Row:
    """One metric of one case, or one plain benchmark."""

    subject: str
    metric: str
    outcome: str
    environment: str
    before: float | None = math.nan
    """None for a failure, and NaN for no value."""
    after: float | None = math.nan
    ratio: float | None = None
    causes: tuple[Cause, ...] = ()
    note: str = ""
    trend: Trend | None = None
    """None for compiled code."""
    counts: bool = True
    """Speedups and the like follow from other metrics, which speak for them."""
    commits: tuple[str, ...] = ()
    """Those that can have made it worse."""
    seen: float = 0
    """The smallest change that would have been reported, as a fraction."""

    @property
    def size(self) -> float:
        return abs(math.log(self.ratio)) if self.ratio else math.inf

    @property
    def rank(self) -> tuple[float, float]:
        # The host's noise leaves many host costs undecided, which must not hide a case's gain.
        if self.outcome == "undecided" and self.metric == HOST_COST.name:
            return OUTCOMES.index("fixed") + 0.5, -self.size
        return OUTCOMES.index(self.outcome), -self.size

    @property
    def past_threshold(self) -> bool:
        return not self.trend or self.size >= math.log1p(self.trend.threshold)


@dataclass(frozen=True)
class Options:
    factor: float | None = None
    """In place of the thresholds and of what is known of the noise."""
    use_stats: bool = True
    wanted: Callable[[SeriesId], bool] = lambda key: True


@dataclass(frozen=True)
class StoredComparison:
    base: Result
    head: Result
    branch: Branch
    """One that has head."""
    rows: list[Row]
    notes: list[str]

    @cached_property
    def cases(self) -> list[list[Row]]:
        """Each one's rows, the gravest first in both orders."""
        found = defaultdict(list)
        for row in sorted(self.rows, key=lambda row: row.rank):
            if row.counts:
                found[row.subject, row.environment].append(row)
        return list(found.values())

    @property
    def tally(self) -> Counter[str]:
        return Counter(own[0].outcome for own in self.cases)

    @property
    def exit_code(self) -> int:
        if self.tally.keys() & {"failing", "slower"}:
            return 1
        return 0 if any(own.outcome not in _NOT_JUDGED for c in self.cases for own in c) else 2

    @property
    def findings(self) -> list[Finding]:
        return findings.grouped(
            Effect(r.outcome, r.subject, r.metric, r.ratio, [*r.causes], r.note)
            if r.outcome != "failing"
            else Effect(r.outcome, r.subject, "", None, [*r.causes])
            for own in self.cases
            for r in own
            if r.outcome in ("failing", "slower", "accepted", "retired", "faster")
        )

    @property
    def span(self) -> Span | None:
        """The commits that can have brought what is worse."""
        worse = [r for r in self.rows if r.counts and r.outcome in ("failing", "slower")]
        commits = {c for r in worse for c in r.commits}
        return (
            self.branch.span(sorted(commits, key=self.branch.place.__getitem__))
            if commits
            else None
        )


def compare_stored(
    source: Source, results: Results, pairs: Sequence[tuple[Result, Result]], options: Options
) -> StoredComparison:
    """`pairs` has base's and head's results in each environment."""
    base, head = pairs[0]
    branches = _branches(source, results, base.commit, head.commit)
    watched = tracks.read_watched(source.results_dir, results.skipped)
    rows: list[Row] = []
    for old, new in pairs:
        if old.setting != new.setting:  # On request. Nothing but the two runs bears on that.
            track = Track(branches[0], *new.setting, results.only([old, new]), source.policy)
            rows += _Sides(source, track, track, old, new, options).rows()
            continue
        line = results.only(r for r in results.results if r.setting == new.setting)
        split = tracks.split(line, branches, source.policy, watched)
        own = [replace(track, retired="", derived=False) for track in split]
        first, second = (next(t for t in own if side in t.results.results) for side in (old, new))
        rows += _Sides(source, first, second, old, new, options).rows()
    notes = [f"Skipped {text}" for text in sorted(results.skipped)]
    return StoredComparison(base, head, branches[0], rows, notes)


def _branches(source: Source, results: Results, base: str, head: str) -> list[Branch]:
    """Head's comes first. A branch that goes on past both knows what the history knows."""
    repository = source.repository
    if not (repository and repository.find(base) and repository.find(head)):
        return [Branch.by_date(results)]

    def of(commit: str) -> Branch:
        for name, tip in source.tips.items():
            if repository.contains(tip, commit):
                branch = Branch.at(name, tip, repository, source.source_paths)
                if commit in branch.line:
                    return branch
        return Branch.at("", commit, repository, source.source_paths)

    first = of(head)
    return [first] if base in first.place else [first, of(base)]


@dataclass(frozen=True)
class _Sides:
    source: Source
    base_track: Track
    track: Track
    base: Result
    head: Result
    options: Options

    def rows(self) -> list[Row]:
        trends = self.base_track.trends | self.track.trends
        rows = [r for k, t in trends.items() if self.options.wanted(k) and (r := self._row(t))]
        judged = {row.trend.key.case for row in rows if row.trend and row.trend.of_a_case}
        rows = [self._as_secondary(row, judged) for row in rows]
        return [*map(self._waived, [*rows, *self._compiled_code()])]

    @cached_property
    def _commits(self) -> tuple[str, ...]:
        """Those of head's first parents that base lacks, oldest first."""
        branch, repository = self.track.branch, self.source.repository
        if self.base.commit == self.head.commit:
            return ()
        if repository and repository.find(self.base.commit) and repository.find(self.head.commit):
            return tuple(repository.line(f"{self.base.commit}..{self.head.commit}"))
        forwards = branch.place[self.base.commit] < branch.place[self.head.commit]
        return tuple(branch.back_to(self.base.commit, self.head.commit)[::-1]) * forwards

    @cached_property
    def _alarms(self) -> dict[SeriesId | None, list[Alarm]]:
        """What the history says of the commits between the two."""
        found, between = defaultdict(list), set(self._commits)
        for alarm in find_alarms(self.track, self.source.waivers):
            if alarm.commits[-1] in between:
                found[alarm.series].append(alarm)
        return found

    @cached_property
    def _ruined(self) -> bool:
        return all_failed(self.head, self.track.results)

    def _row(self, trend: Trend) -> Row | None:
        key = trend.key
        old, new = (
            track.results.series.get(key, {}).get(result, math.nan)
            for track, result in ((self.base_track, self.base), (self.track, self.head))
        )
        if _status(old) == _status(new) == "skipped":
            return None
        row = Row(
            trend.subject, trend.metric, "not compared", key.environment, old, new, trend=trend
        )
        row = replace(row, commits=self._commits)
        outcome = by_status(_status(old), _status(new))
        if outcome == "failing":
            gone = absence(key, self.head, self.track.results, has_run=True)
            if not gone:
                return row
            why = [EVERYTHING_FAILED] * self._ruined + [findings.failure(gone[1])] * bool(gone[1])
            return replace(row, outcome=gone[0], causes=tuple(why))
        return replace(row, outcome=outcome) if outcome else self._judged(row, key)

    def _judged(self, row: Row, key: SeriesId) -> Row:
        first, staircase = self.base_track.staircases[key], self.track.staircases[key]
        if self.base not in first.trend.values or self.head not in staircase.trend.values:
            return row  # A time of zero.
        factor, scales = self.options.factor, staircase.scales
        if factor:
            points = first.point(self.base), staircase.point(self.head)
            judged = scales.judge_by_factor(*points, factor, self.options.use_stats)
        elif staircase.trend.derived or self.base.setting != self.head.setting:
            judged = scales.judge(first.point(self.base), staircase.point(self.head))
        else:
            judged = staircase.between(self.base, self.head, None if first is staircase else first)
        row = replace(
            row,
            outcome=judged.verdict,
            before=judged.before.value,
            after=judged.after.value,
            ratio=judged.ratio,
            causes=scales.causes(judged) if judged.verdict != "unchanged" else (),
            seen=max(
                factor - 1 if factor else staircase.trend.threshold,
                math.expm1(min(judged.evidence.margin, 9)),
            ),
        )
        return row if factor or judged.across else self._with_history(row, key)

    def _with_history(self, row: Row, key: SeriesId) -> Row:
        """The history knows where a step is, and what measuring again or the config made of it."""
        alarms = self._alarms.get(key, [])
        worse = [alarm for alarm in alarms if alarm.effect.outcome in WORSENINGS]
        row = replace(row, commits=tuple(c for a in worse for c in a.commits) or row.commits)
        outcome, alarm = overruled(row.outcome, alarms)
        if alarm and outcome == "slower":
            ratio = row.ratio if row.outcome == "slower" else alarm.effect.ratio
            row = replace(row, ratio=ratio, causes=tuple(alarm.effect.causes))
        return replace(row, outcome=outcome, note=alarm.effect.note if alarm else "")

    @staticmethod
    def _as_secondary(row: Row, judged_cases: set[str]) -> Row:
        """A derived metric counts only where nothing else of its case was stored."""
        trend = row.trend
        assert trend
        counts = not is_secondary(trend) or (trend.derived and trend.key.case not in judged_cases)
        if trend.derived:
            row = replace(row, subject=trend.key.case, metric=tracked_by(trend.key.benchmark).name)
        return replace(row, counts=counts)

    def _waived(self, row: Row) -> Row:
        if row.outcome not in ("slower", "failing"):
            return row
        waivers, good, bad = self.source.waivers, self.base.commit, self.head.commit
        if row.trend and not self.track.results.is_current(row.trend.key):
            return replace(row, outcome="retired", note="The benchmark was removed or changed.")
        name = row.trend.key.name if row.trend else row.subject
        reason = waivers.ignoring(name, self.track.branch.name, bad, row.ratio)
        if row.outcome == "slower" and not reason:
            reason = waivers.accepting(row.subject, row.metric, row.ratio, good, bad)
        return replace(row, outcome="accepted", note=reason) if reason else row

    def _compiled_code(self) -> Iterator[Row]:
        """Without a GPU, that is all that is known of most cases."""
        old, new = self.base.journal.traces, self.head.journal.traces
        for case in sorted(old.keys() & new.keys()):
            if new[case].compiled_for and old[case].status == new[case].status == "ok":
                harms = tuple(causes.harms(old[case], new[case]))
                healed = causes.harms(new[case], old[case])
                outcome = "slower" if harms else "faster" if healed else "unchanged"
                row = Row(case, COMPILED_CODE.name, outcome, self.head.environment, causes=harms)
                yield replace(row, commits=self._commits)


def _status(value: float | None) -> Status:
    return "failed" if value is None else "skipped" if math.isnan(value) else "ok"
