"""What a track has to report: its steps and failures, with what measuring again made of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal

from ...schema.metrics import CONTROL_TRAIT, LATENCIES
from ...schema.triage import TriageRecord, TriageResult
from ...store.results import SeriesId
from .. import findings
from ..findings import Effect, Finding
from ..rules.history_steps import Change
from ..trends import Trend
from .tracks import Track
from .waivers import Waivers

Evidence = Literal["checked", "crept", "stored", "newest"]

_NEAREST_POINTS = 5
_AGAINST_THE_CODE = ("slower", "failing")


@dataclass(frozen=True)
class Alarm:
    effect: Effect
    evidence: Evidence
    good: str | None
    """A commit before it. None for a case that has never run."""
    commits: tuple[str, ...]
    """The culprits that a bisection left, or else the first measured commit that shows it."""
    series: SeriesId | None

    @property
    def stands(self) -> bool:
        return self.effect.outcome in _AGAINST_THE_CODE


@dataclass(frozen=True)
class Incident:
    """Alarms with one cause."""

    finding: Finding
    evidence: Evidence
    good: str | None
    commits: tuple[str, ...]

    @property
    def stands(self) -> bool:
        return self.finding.outcome in _AGAINST_THE_CODE


def find_alarms(track: Track, waivers: Waivers) -> list[Alarm]:
    index = TriageIndex(track)
    alarms = [*_confirmed(track, index), *_never_ran(track)]
    for change in judged_changes(track):
        record, triaged = index.on(change) or (None, None)
        alarm = alarm_for(change)
        if record and triaged and triaged.verdict == "confirmed":
            if change.outcome == "failing":
                alarms.append(_attributed(alarm, record, track))
        elif triaged and triaged.verdict == "dismissed" and change.outcome == "slower":
            alarms.append(replace(alarm, effect=replace(alarm.effect, outcome="dismissed")))
        else:
            alarms.append(alarm)
    return [waived(alarm, track, waivers) for alarm in alarms]


def incidents(alarms: Iterable[Alarm], track: Track) -> list[Incident]:
    """Newest first."""
    groups = defaultdict(list)
    for alarm in alarms:
        groups[alarm.evidence, alarm.good, alarm.commits].append(alarm.effect)
    found = [Incident(f, *key) for key, own in groups.items() for f in findings.grouped(own)]
    return sorted(found, key=lambda incident: -track.branch.place[incident.commits[-1]])


def judged_trends(track: Track) -> Iterator[Trend]:
    """Leave out series that no longer run, which could never recover, and those with a control."""
    for key, trend in track.history.trends.items():
        controlled = CONTROL_TRAIT in trend.traits and not trend.of_a_case
        if track.results.is_current(key) and not (trend.derived or controlled):
            yield trend


def judged_changes(track: Track) -> list[Change]:
    judged = {None, *(trend.key for trend in judged_trends(track))}
    return [change for change in track.history.changes if change.series in judged]


def alarm_for(change: Change) -> Alarm:
    effect = Effect(change.outcome, change.subject, change.metric, change.ratio, [*change.causes])
    good, bad = change.last_before.commit, change.first_after.commit
    return Alarm(effect, "newest" if change.newest else "stored", good, (bad,), change.series)


def waived(alarm: Alarm, track: Track, waivers: Waivers) -> Alarm:
    effect, bad = alarm.effect, alarm.commits[-1]
    if not alarm.stands:
        return alarm
    name = alarm.series.name if alarm.series else effect.case
    reason = waivers.ignoring(name, track.branch, bad, effect.ratio)
    if alarm.good and not reason:
        reason = waivers.accepting(effect.case, effect.metric, effect.ratio, alarm.good, bad)
    return (
        replace(alarm, effect=replace(effect, outcome="accepted", note=reason)) if reason else alarm
    )


class TriageIndex:
    """A track's triage results, by case and metric, newest first."""

    def __init__(self, track: Track) -> None:
        self._place = track.branch.place
        self.found: dict[tuple[str, str], list[tuple[TriageRecord, TriageResult]]] = defaultdict(
            list
        )
        for record in reversed(track.watched.triage_records):
            for triaged in record.results if record.environment == track.environment else ():
                self.found[triaged.case, triaged.metric].append((record, triaged))

    def on(self, change: Change) -> tuple[TriageRecord, TriageResult] | None:
        """A confirmed one accounts only for a step at its culprit, since a range can hold two."""
        place = self._place
        low, high = place[change.last_before.commit], place[change.first_after.commit]
        for record, triaged in self.found.get((change.subject, change.metric), ()):
            good, bad = place.get(record.good), place.get(record.bad)
            if triaged.verdict == "confirmed":
                inside = any(low < place.get(commit, -1) <= high for commit in record.culprits)
                covers = inside or (good, bad) == (low, high)
            else:
                covers = good is not None and bad is not None and good <= low and high <= bad
            if covers:
                return record, triaged
        return None


def _attributed(alarm: Alarm, record: TriageRecord, track: Track) -> Alarm:
    commits = tuple(commit for commit in record.culprits if commit in track.branch.place)
    if not commits:  # A force-push has taken them.
        return alarm
    evidence: Evidence = "crept" if record.crept else "checked"
    return replace(alarm, evidence=evidence, good=record.good, commits=commits)


def _confirmed(track: Track, index: TriageIndex) -> Iterator[Alarm]:
    """These need no step in the series, which may be too short or too noisy to show one."""
    place = track.branch.place
    for trend in judged_trends(track):
        reported = set()
        for record, triaged in index.found.get((trend.subject, trend.metric), ()):
            effect = Effect("slower", triaged.case, triaged.metric, triaged.ratio, triaged.causes)
            alarm = _attributed(Alarm(effect, "stored", None, (), trend.key), record, track)
            if triaged.verdict == "confirmed" and alarm.commits and alarm.commits not in reported:
                reported.add(alarm.commits)
                if _undone(trend, triaged, alarm.commits, place):
                    alarm = replace(alarm, effect=replace(effect, outcome="recovered"))
                yield alarm


def _undone(
    trend: Trend, triaged: TriageResult, commits: tuple[str, ...], place: dict[str, int]
) -> bool:
    """Whether the series has lost half of the rise, counted from before it or from its start."""
    first, last = place[commits[0]], place[commits[-1]]
    before = [v for r, v in trend.points.items() if place[r.commit] < first][-_NEAREST_POINTS:]
    after = [v for r, v in trend.points.items() if place[r.commit] >= last]
    if not before or len(after) < 2:
        return False
    old, new, ratio = median(before), after[0], triaged.ratio
    rises = [(old, old * ratio), (new / ratio, new)] if ratio else [(old, new)]
    return not all(trend.still_worse(*rise) for rise in rises)


def _never_ran(track: Track) -> Iterator[Alarm]:
    for trend in judged_trends(track):
        if not trend.points and (trend.definition in LATENCIES or not trend.of_a_case):
            first, last = next(iter(trend.series)), next(reversed(trend.series))
            measurement = last.journal.cases.get(trend.key.case)
            why = [findings.failure(measurement.reason)] if measurement else []
            effect = Effect("failing", trend.subject, "", None, why)
            yield Alarm(effect, "stored", None, (first.commit,), trend.key)
