"""What looks like a regression in a track, and has not been measured again."""

from collections import defaultdict

from ..history.alarms import TriageIndex, alarm_for, judged_changes, judged_trends, waived
from ..history.tracks import Track
from ..history.waivers import Waivers
from ..rules.history_steps import Change
from ..rules.suspects import is_bad_news, jumps


def open_suspects(track: Track, waivers: Waivers) -> list[list[Change]]:
    """Return them in groups that lie between the same two commits, newest first."""
    found = [change for change in judged_changes(track) if is_bad_news(change, track.history)]
    found += [jump for trend in judged_trends(track) for jump in jumps(trend)]
    index = TriageIndex(track)
    groups: dict[tuple[int, int], dict[tuple[str, str], Change]] = defaultdict(dict)
    for change in found:
        accepted = waived(alarm_for(change), track, waivers).effect.outcome == "accepted"
        if not (accepted or index.on(change)):
            place = track.branch.place
            ends = place[change.first_after.commit], place[change.last_before.commit]
            groups[ends].setdefault((change.subject, change.metric), change)
    return [list(groups[ends].values()) for ends in sorted(groups, reverse=True)]
