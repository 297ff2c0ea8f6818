"""What looks like a regression and has not been measured again.

Measuring decides, so the bar here is lower than for a step that is reported by itself.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from ..history.alarms import Rulings, alarm_for, judged_changes, judged_readings, waived
from ..history.changes import Change
from ..history.readings import Reading
from ..history.steps import LONE_CHANGE
from ..history.tracks import Track
from ..history.waivers import Waivers

_DEVIATIONS = 3


def open_suspects(track: Track, waivers: Waivers) -> list[list[Change]]:
    """Return them in groups that lie between the same two commits, newest first."""
    found = [change for change in judged_changes(track) if _is_bad_news(change, track)]
    found += [jump for reading in judged_readings(track) for jump in _jumps(reading)]
    rulings = Rulings(track)
    groups: dict[tuple[int, int], dict[tuple[str, str], Change]] = defaultdict(dict)
    for change in found:
        accepted = waived(alarm_for(change), track, waivers).effect.outcome == "accepted"
        if not (accepted or rulings.on(change)):
            place = track.branch.place
            ends = place[change.first_after.commit], place[change.last_before.commit]
            groups[ends].setdefault((change.subject, change.figure), change)
    return [list(groups[ends].values()) for ends in sorted(groups, reverse=True)]


def _is_bad_news(change: Change, track: Track) -> bool:
    if change.series is None:  # Compiled code is the same each time.
        return False
    if change.outcome == "environment":  # The code may have changed along with the card.
        reading = track.history.readings[change.series]
        return reading.still_worse(change.before or 0, change.after or 0)
    return change.outcome in ("slower", "failing")


def _jumps(reading: Reading) -> Iterator[Change]:
    """Those in a series too short for steps, and a newest point that is too low for one."""
    points, levels = list(reading.points.items()), reading.levels
    if reading.exact:
        return
    if levels.noise is None:
        least, pairs = math.log1p(LONE_CHANGE), list(pairwise(points))
    else:
        least, pairs = (
            _DEVIATIONS * levels.noise,
            [((points[-2][0], levels.values[-1]), points[-1])],
        )
    for (last, old), (first, new) in pairs:
        large = abs(math.log(new / old)) >= max(least, math.log1p(reading.threshold))
        if large and reading.still_worse(old, new):
            yield Change(
                reading.subject,
                reading.figure,
                "slower",
                last,
                first,
                before=old,
                after=new,
                ratio=new / old,
                series=reading.key,
            )
