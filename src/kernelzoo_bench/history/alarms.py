"""What a track has to report: its steps and failures, with what measuring again made of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal

from . import findings
from .changes import Change
from .findings import Effect, Finding
from .policy import LATENCIES
from .readings import Reading
from .results import SeriesId
from .tracks import Track
from .waivers import Waivers
from .watch_log import Inquiry, Ruling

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
    rulings = Rulings(track)
    alarms = [*_confirmed(track, rulings), *_never_ran(track)]
    for change in judged_changes(track):
        inquiry, ruling = rulings.on(change) or (None, None)
        alarm = alarm_for(change)
        if inquiry and ruling and ruling.verdict == "confirmed":
            if change.outcome == "failing":
                alarms.append(_attributed(alarm, inquiry, track))
        elif ruling and ruling.verdict == "dismissed" and change.outcome == "slower":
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


def judged_readings(track: Track) -> Iterator[Reading]:
    """A series that runs no more can never recover, and one with a witness is judged by that."""
    for key, reading in track.history.readings.items():
        witnessed = "witness" in reading.traits and not reading.of_a_case
        if track.results.is_current(key) and not (reading.derived or witnessed):
            yield reading


def judged_changes(track: Track) -> list[Change]:
    judged = {None, *(reading.key for reading in judged_readings(track))}
    return [change for change in track.history.changes if change.series in judged]


def alarm_for(change: Change) -> Alarm:
    effect = Effect(change.outcome, change.subject, change.figure, change.ratio, [*change.causes])
    good, bad = change.last_before.commit, change.first_after.commit
    return Alarm(effect, "newest" if change.newest else "stored", good, (bad,), change.series)


def waived(alarm: Alarm, track: Track, waivers: Waivers) -> Alarm:
    effect, bad = alarm.effect, alarm.commits[-1]
    if not alarm.stands:
        return alarm
    name = alarm.series.name if alarm.series else effect.case
    reason = waivers.ignoring(name, track.branch, bad, effect.ratio)
    if alarm.good and not reason:
        reason = waivers.accepting(effect.case, effect.figure, effect.ratio, alarm.good, bad)
    return (
        replace(alarm, effect=replace(effect, outcome="accepted", note=reason)) if reason else alarm
    )


class Rulings:
    """Those of a track's inquiries, by case and figure, newest first."""

    def __init__(self, track: Track) -> None:
        self._place = track.branch.place
        self.found: dict[tuple[str, str], list[tuple[Inquiry, Ruling]]] = defaultdict(list)
        for inquiry in reversed(track.watched.inquiries):
            for ruling in inquiry.rulings if inquiry.environment == track.environment else ():
                self.found[ruling.case, ruling.figure].append((inquiry, ruling))

    def on(self, change: Change) -> tuple[Inquiry, Ruling] | None:
        """A confirmed one accounts only for a step at its culprit, since a range can hold two."""
        place = self._place
        low, high = place[change.last_before.commit], place[change.first_after.commit]
        for inquiry, ruling in self.found.get((change.subject, change.figure), ()):
            good, bad = place.get(inquiry.good), place.get(inquiry.bad)
            if ruling.verdict == "confirmed":
                inside = any(low < place.get(commit, -1) <= high for commit in inquiry.culprits)
                covers = inside or (good, bad) == (low, high)
            else:
                covers = good is not None and bad is not None and good <= low and high <= bad
            if covers:
                return inquiry, ruling
        return None


def _attributed(alarm: Alarm, inquiry: Inquiry, track: Track) -> Alarm:
    commits = tuple(commit for commit in inquiry.culprits if commit in track.branch.place)
    if not commits:  # A force-push has taken them.
        return alarm
    evidence: Evidence = "crept" if inquiry.crept else "checked"
    return replace(alarm, evidence=evidence, good=inquiry.good, commits=commits)


def _confirmed(track: Track, rulings: Rulings) -> Iterator[Alarm]:
    """These need no step in the series, which may be too short or too noisy to show one."""
    place = track.branch.place
    for reading in judged_readings(track):
        reported = set()
        for inquiry, ruling in rulings.found.get((reading.subject, reading.figure), ()):
            effect = Effect("slower", ruling.case, ruling.figure, ruling.ratio, ruling.causes)
            alarm = _attributed(Alarm(effect, "stored", None, (), reading.key), inquiry, track)
            if ruling.verdict == "confirmed" and alarm.commits and alarm.commits not in reported:
                reported.add(alarm.commits)
                if _undone(reading, ruling, alarm.commits, place):
                    alarm = replace(alarm, effect=replace(effect, outcome="recovered"))
                yield alarm


def _undone(
    reading: Reading, ruling: Ruling, commits: tuple[str, ...], place: dict[str, int]
) -> bool:
    """Whether the series has lost half of the rise, counted from before it or from its start."""
    first, last = place[commits[0]], place[commits[-1]]
    before = [v for r, v in reading.points.items() if place[r.commit] < first][-_NEAREST_POINTS:]
    after = [v for r, v in reading.points.items() if place[r.commit] >= last]
    if not before or len(after) < 2:
        return False
    old, new, ratio = median(before), after[0], ruling.ratio
    rises = [(old, old * ratio), (new / ratio, new)] if ratio else [(old, new)]
    return not all(reading.still_worse(*rise) for rise in rises)


def _never_ran(track: Track) -> Iterator[Alarm]:
    for reading in judged_readings(track):
        if not reading.points and (reading.figure in LATENCIES or not reading.of_a_case):
            first, last = next(iter(reading.series)), next(reversed(reading.series))
            measurement = last.journal.cases.get(reading.key.case)
            why = [findings.failure(measurement.reason)] if measurement else []
            effect = Effect("failing", reading.subject, "", None, why)
            yield Alarm(effect, "stored", None, (first.commit,), reading.key)
