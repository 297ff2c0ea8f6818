"""The feed's entries: one for each bad commit on a machine, so that a reader is told of it once."""

from dataclasses import dataclass, field
from functools import cached_property

from ..regression.history.alarms import Alarm, Incident, worst_first
from .views import View

_MOST_ENTRIES = 100


@dataclass
class Entry:
    view: View
    incidents: list[Incident] = field(default_factory=list)
    """Worst first."""

    @property
    def published_ms(self) -> float:
        return self.view.shown_at(self.incidents[0].lead).date_ms

    @cached_property
    def updated_ms(self) -> float:
        """It moves on when a part of it recovers, which makes a feed reader show it again."""
        ended = (a for i in self.incidents for a in i.alarms if a.effect.outcome == "recovered")
        return max([self.published_ms, *(_recovered_ms(self.view, alarm) for alarm in ended)])


def entries(views: list[View]) -> list[Entry]:
    found: dict[tuple[str, ...], Entry] = {}
    for view in views:
        for incident in worst_first(view.incidents):
            told = incident.stands or incident.finding.outcome == "recovered"
            if told and incident.lead.evidence not in ("newest", "merged"):
                key = view.track.machine, view.track.environment, incident.span.commits[-1]
                if (entry := found.setdefault(key, Entry(view))).view is view:
                    entry.incidents.append(incident)
    for entry in found.values():
        entry.incidents.sort(key=lambda incident: not incident.stands)
    return sorted(found.values(), key=lambda entry: -entry.updated_ms)[:_MOST_ENTRIES]


def _recovered_ms(view: View, alarm: Alarm) -> float:
    """Return the date of the first run that no longer has the regression."""
    track, first = view.track, view.shown_at(alarm)
    if alarm.series is None:  # Compiled code.
        return track.newest.date_ms
    trend = track.trends[alarm.series]
    points, results = trend.points, list(trend.points)
    start = track.branch.first_from(first.commit, results)
    stated = alarm.change.before if alarm.change else None
    old = points[results[start - 1]] if stated is None else stated
    later = results[start + 1 :]
    healed = (r for r in later if not trend.remains(old, points[results[start]], points[r]))
    return next(healed, track.newest).date_ms
