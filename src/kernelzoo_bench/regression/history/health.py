"""Whether a branch's tip is healthy, in a word and a sentence."""

from dataclasses import dataclass

from ...schema.units import counted
from ...stats.change_points import LEAST_POINTS
from ...store.git import GitError
from .alarms import Alarm, Incident, judged_trends
from .source import Source
from .tracks import Track

STATES = {
    "failing": "Failing",
    "regressed": "Regressed",
    "suspected": "Suspected regression",
    "healthy": "Healthy",
    "unjudged": "Too few runs to judge",
    "stale": "Out of date",
    "unmeasured": "Not measured yet",
    "retired": "No longer measured",
}
"""Of several machines, the one whose state comes first speaks for the branch."""
_COUNTED = {
    "failing": "failing",
    "regressed": "worse",
    "suspected": "worse in the newest run alone",
}


@dataclass(frozen=True)
class Health:
    state: str
    detail: str
    currency: str = ""
    """How the newest measured commit stands to the tip."""

    @property
    def word(self) -> str:
        return STATES[self.state]

    @property
    def alarming(self) -> bool:
        return self.state in ("failing", "regressed", "suspected")


NO_RESULTS = Health("unmeasured", "No commit has been measured.")


def health(track: Track, incidents: list[Incident], source: Source) -> Health:
    tip, newest = track.branch.tip, track.newest.commit
    currency, stale = _currency(track, source)
    if track.retired:
        return Health("retired", track.retired, currency)
    if tip != newest and (reasons := track.watched.failures.get(tip)):
        return Health("failing", f"{tip[:8]} could not be measured: {reasons[-1]}", currency)
    unresolved = [incident for incident in incidents if incident.stands]
    cases: dict[str, set[str]] = {state: set() for state in _COUNTED}
    for incident in unresolved:
        state = "suspected" if incident.lead.evidence == "newest" else "regressed"
        cases["failing" if incident.finding.outcome == "failing" else state] |= {
            *incident.finding.cases
        }
    if found := {state: len(own) for state, own in cases.items() if own}:
        texts = [f"{counted(count, 'case')} {_COUNTED[state]}" for state, count in found.items()]
        return Health(next(iter(found)), f"{', '.join(texts)}.", currency)
    trends = list(judged_trends(track))
    noisy = [trend for trend in trends if not trend.exact] or trends
    judged = sum(trend.long_enough for trend in noisy)
    ran = "Nothing fails"
    if left_out := {r.subject for r in trends} - {
        r.subject for r in trends if track.newest in r.series
    }:
        currency = f"{currency} That run left out {counted(len(left_out), 'case')}.".strip()
        ran = "Nothing failed when last run"
    if not judged:
        needed = 2 if any(trend.of_a_case for trend in noisy) else LEAST_POINTS
        detail = f"{ran}. A timing needs {needed} commits to be judged."
        return Health("stale" if stale else "unjudged", detail, currency)
    short = f" {len(noisy) - judged} more have too few runs." if judged < len(noisy) else ""
    unsure = {a.effect.case for i in incidents for a in i.alarms if _is_open(a, track)}
    short += f" {counted(len(unsure), 'case')} may be worse, and undecided." if unsure else ""
    detail = f"{ran}, and none of {judged} series has regressed.{short}"
    return Health("stale" if stale else "healthy", detail, currency)


def _is_open(alarm: Alarm, track: Track) -> bool:
    change = alarm.change
    if not (change and change.series and alarm.effect.outcome == "undecided"):
        return False
    return track.trends[change.series].still_worse(change.before or 0, change.after or 0)


def _currency(track: Track, source: Source) -> tuple[str, bool]:
    """Also return whether the tip could differ. Only the package is taken from a commit."""
    tip, newest = track.branch.tip, track.newest.commit
    if tip == newest or not (track.branch.name and source.repository):
        return "", False
    behind = counted(track.branch.place[tip] - track.branch.place[newest], "later commit")
    try:
        changed = source.repository.git(
            "diff", "--name-only", newest, tip, "--", *source.source_paths
        )
    except GitError:
        changed = "unknown"
    same = "" if changed else ", and the same package"
    return f"{track.branch.name} has {behind}{same}.", bool(changed)
