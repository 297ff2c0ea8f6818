"""What looks like a regression in a track, and has not been measured again.

Measuring decides, so this takes undecided steps too, and those that were put down to the machine.
"""

from collections import defaultdict
from dataclasses import replace

from ...suite.waivers import Waivers
from ..history.alarms import TriageIndex, alarm_for, judged_trends, waived
from ..history.steps import Change
from ..history.tracks import Track


def open_suspects(track: Track, waivers: Waivers) -> list[list[Change]]:
    """Return them in groups that lie between the same two commits, newest first."""
    judged, index = {trend.key for trend in judged_trends(track)}, TriageIndex(track)
    groups: dict[tuple[int, int], dict[tuple[str, str], Change]] = defaultdict(dict)
    for change in track.changes:
        # Compiled code has no series, and is the same each time.
        if not (change.series in judged and change.last_before and _is_bad_news(change, track)):
            continue
        worst = change if change.outcome == "failing" else replace(change, outcome="slower")
        accepted = waived(alarm_for(worst, track), track, waivers).effect.outcome == "accepted"
        if not (accepted or index.on(change)):
            place = track.branch.place
            ends = place[change.first_after.commit], place[change.last_before.commit]
            groups[ends].setdefault((change.subject, change.metric), change)
    return [list(groups[ends].values()) for ends in sorted(groups, reverse=True)]


def _is_bad_news(change: Change, track: Track) -> bool:
    assert change.series and change.last_before
    if change.last_before.environment != track.environment:  # It cannot be measured there again.
        return False
    if change.outcome in ("environment", "undecided"):
        trend = track.trends[change.series]
        return trend.has_direction and trend.still_worse(change.before or 0, change.after or 0)
    return change.outcome in ("slower", "failing") and not change.merged


def ends(suspects: list[Change]) -> tuple[str, str]:
    """Return the two commits that a group lies between."""
    first = suspects[0]
    assert first.last_before
    return first.last_before.commit, first.first_after.commit
