"""What a track has to report: its changes, and what the config and triage made of them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal

from ...schema.metrics import CONTROL_TRAIT
from ...schema.triage import TriageRecord, TriageResult
from ...store.results import SeriesId
from ...suite.waivers import Waivers
from .. import findings
from ..findings import Effect, Finding
from .branches import Span
from .evidence import NEAREST_POINTS
from .steps import Change
from .tracks import Track
from .trends import NOISE_DEVIATIONS, Trend

Basis = Literal["checked", "crept", "stored", "newest", "merged"]

WORSENINGS = ("slower", "recovered", "accepted", "dismissed")
_AGAINST_THE_CODE = ("slower", "failing")
# A step that one run shows is ranked as if it were this share of its size.
_UNCONFIRMED_WEIGHT = 0.5


@dataclass(frozen=True)
class Alarm:
    effect: Effect
    evidence: Basis
    good: str | None
    """A commit before it. None for a case that has never run."""
    commits: tuple[str, ...]
    """Those that can have brought it, oldest first."""
    series: SeriesId | None
    change: Change | None = None
    """None if only measuring again has shown it."""

    @property
    def stands(self) -> bool:
        return self.effect.outcome in _AGAINST_THE_CODE and self.evidence != "merged"

    @property
    def weight(self) -> float:
        """The size that it has beyond doubt, as a logarithm. What has no size comes first."""
        if not (ratio := self.effect.ratio):
            return math.inf
        noise = NOISE_DEVIATIONS * ((self.change and self.change.noise) or 0)
        size = max(abs(math.log(ratio)) - noise, abs(math.log(ratio)) / 10)
        return size * (_UNCONFIRMED_WEIGHT if self.evidence == "newest" else 1)


@dataclass(frozen=True)
class Incident:
    """Alarms with one cause."""

    finding: Finding
    span: Span
    alarms: list[Alarm]
    """The weightiest first."""

    @property
    def lead(self) -> Alarm:
        return self.alarms[0]

    @property
    def stands(self) -> bool:
        return self.lead.stands


def find_alarms(track: Track, waivers: Waivers, derived: bool = False) -> list[Alarm]:
    """`derived` adds speedups and the like."""
    index = TriageIndex(track)
    alarms = list(_confirmed(track, index))
    for change in track.changes:
        if change.series and is_secondary(track.trends[change.series]) and not derived:
            continue
        record, triaged = index.on(change) or (None, None)
        alarm = alarm_for(change, track)
        if record and triaged and triaged.verdict == "confirmed":
            if change.outcome == "failing":
                alarms.append(_attributed(alarm, record, track))
        elif (
            triaged and triaged.verdict == "dismissed" and change.outcome in ("slower", "undecided")
        ):
            alarms.append(_as(alarm, "dismissed"))
        else:
            alarms.append(alarm)
    return [_retired(waived(alarm, track, waivers), track) for alarm in alarms]


def incidents(alarms: Iterable[Alarm], track: Track) -> list[Incident]:
    """Newest first."""
    groups = defaultdict(list)
    for alarm in alarms:
        groups[alarm.evidence, alarm.good, alarm.commits].append(alarm)
    found = []
    for (_, _, commits), own in groups.items():
        of_effect = {id(alarm.effect): alarm for alarm in own}
        for effects in findings.groups(alarm.effect for alarm in own):
            members = sorted((of_effect[id(e)] for e in effects), key=lambda alarm: -alarm.weight)
            found.append(Incident(findings.finding(effects), track.branch.span(commits), members))
    return sorted(found, key=lambda own: -track.branch.place[own.span.commits[-1]])


def worst_first(found: Iterable[Incident]) -> list[Incident]:
    return sorted(found, key=lambda own: (own.finding.outcome != "failing", -own.lead.weight))


def overruled(verdict: str, between: Sequence[Alarm]) -> tuple[str, Alarm | None]:
    """Amend a verdict on two commits by what triage or the config made of the steps between."""
    bad = [alarm for alarm in between if alarm.effect.outcome in WORSENINGS]
    outcomes = {alarm.effect.outcome for alarm in bad}
    if verdict == "faster" or not bad:
        return verdict, None
    if checked := next((a for a in bad if a.stands and a.evidence in ("checked", "crept")), None):
        return "slower", checked
    if outcomes == {"dismissed"} and verdict in ("slower", "undecided"):
        return "unchanged", bad[0]
    if verdict == "slower" and outcomes <= {"accepted", "dismissed"}:
        return "accepted", next(alarm for alarm in bad if alarm.effect.outcome == "accepted")
    return verdict, None


def judged_trends(track: Track) -> Iterator[Trend]:
    """Leave out series that no longer run, which could never recover, and those with a control."""
    for key, trend in track.trends.items():
        if track.results.is_current(key) and not is_secondary(trend):
            yield trend


def is_secondary(trend: Trend) -> bool:
    return trend.derived or (CONTROL_TRAIT in trend.traits and not trend.of_a_case)


def alarm_for(change: Change, track: Track) -> Alarm:
    effect = Effect(change.outcome, change.subject, change.metric, change.ratio, [*change.causes])
    if change.remaining:
        effect = replace(effect, ratio=change.remaining, first_ratio=change.ratio)
    good, bad = change.last_before.commit if change.last_before else None, change.first_after.commit
    commits = track.branch.back_to(good, bad)[::-1] if good else [bad]
    evidence: Basis = "merged" if change.merged else "newest" if change.newest else "stored"
    return Alarm(effect, evidence, good, tuple(commits), change.series, change)


def waived(alarm: Alarm, track: Track, waivers: Waivers) -> Alarm:
    effect, bad = alarm.effect, alarm.commits[-1]
    if effect.outcome not in _AGAINST_THE_CODE:
        return alarm
    name = alarm.series.name if alarm.series else effect.case
    reason = waivers.ignoring(name, track.branch.name, bad, effect.ratio)
    if alarm.good and not reason:
        reason = waivers.accepting(effect.case, effect.metric, effect.ratio, alarm.good, bad)
    return _as(alarm, "accepted", reason) if reason else alarm


def _retired(alarm: Alarm, track: Track) -> Alarm:
    """What is no longer measured could never recover."""
    removed = alarm.series and not track.results.is_current(alarm.series)
    why = "The benchmark was removed or changed." if removed else track.retired
    return _as(alarm, "retired", why) if why and alarm.stands else alarm


def _as(alarm: Alarm, outcome: str, note: str = "") -> Alarm:
    return replace(alarm, effect=replace(alarm.effect, outcome=outcome, note=note))


class TriageIndex:
    """A track's triage results, by case and metric, newest first."""

    def __init__(self, track: Track) -> None:
        self._place = track.branch.place
        self.found: dict[tuple[str, str], list[tuple[TriageRecord, TriageResult]]] = defaultdict(
            list
        )
        environments = {result.environment for result in track.results.results}
        for record in reversed(track.watched.triage_records):
            for triaged in record.results if record.environment in environments else ():
                self.found[triaged.case, triaged.metric].append((record, triaged))

    def on(self, change: Change) -> tuple[TriageRecord, TriageResult] | None:
        """A confirmed one accounts only for a step at its culprit, since a range can hold two."""
        if not change.last_before or change.merged:
            return None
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
    evidence: Basis = "crept" if record.crept else "checked"
    return replace(alarm, evidence=evidence, good=record.good, commits=commits)


def _confirmed(track: Track, index: TriageIndex) -> Iterator[Alarm]:
    """These need no step in the series, which may be too short or too noisy to show one."""
    for trend in judged_trends(track):
        reported = set()
        for record, triaged in index.found.get((trend.subject, trend.metric), ()):
            effect = Effect("slower", triaged.case, triaged.metric, triaged.ratio, triaged.causes)
            alarm = _attributed(Alarm(effect, "stored", None, (), trend.key), record, track)
            if triaged.verdict == "confirmed" and alarm.commits and alarm.commits not in reported:
                reported.add(alarm.commits)
                yield _as_it_stands(alarm, trend, track.branch.place)


def _as_it_stands(alarm: Alarm, trend: Trend, place: dict[str, int]) -> Alarm:
    """What is left is counted from before the rise or from its start, whichever is less."""
    first, last = place[alarm.commits[0]], place[alarm.commits[-1]]
    before = [v for r, v in trend.points.items() if place[r.commit] < first][-NEAREST_POINTS:]
    after = [v for r, v in trend.points.items() if place[r.commit] >= last]
    if not before or len(after) < 2:
        return alarm
    old, new, ratio = median(before), after[0], alarm.effect.ratio
    rises = [(old, old * ratio), (new / ratio, new)] if ratio else [(old, new)]
    if not all(trend.still_worse(*rise) for rise in rises):
        return _as(alarm, "recovered")
    if (
        ratio
        and old > 0
        and trend.worsening(after[-1], new) > 0
        and trend.remains(after[-1], new, new)
    ):
        left = replace(alarm.effect, ratio=after[-1] / old, first_ratio=ratio)
        return replace(alarm, effect=left)
    return alarm
