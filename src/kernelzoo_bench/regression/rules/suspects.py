"""The rule of `kernelzoo watch`: what is worth measuring again, and what a second run says of it.

Measuring decides, so the bar here is lower than for a step that is reported by itself.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from ...schema.triage import TriageResult
from ...stats.change_points import LONE_CHANGE
from ..trends import Trend
from .history_steps import Change, History

_DEVIATIONS = 3


def is_bad_news(change: Change, history: History) -> bool:
    if change.series is None:  # Compiled code is the same each time.
        return False
    if change.outcome == "environment":  # The code may have changed along with the card.
        trend = history.trends[change.series]
        return trend.still_worse(change.before or 0, change.after or 0)
    return change.outcome in ("slower", "failing")


def jumps(trend: Trend) -> Iterator[Change]:
    """Those in a series too short for steps, and a newest point that is too low for one."""
    points, levels = list(trend.points.items()), trend.levels
    if trend.exact:
        return
    if levels.noise is None:
        least, pairs = math.log1p(LONE_CHANGE), list(pairwise(points))
    else:
        least, pairs = (
            _DEVIATIONS * levels.noise,
            [((points[-2][0], levels.values[-1]), points[-1])],
        )
    for (last, old), (first, new) in pairs:
        large = abs(math.log(new / old)) >= max(least, math.log1p(trend.threshold))
        if large and trend.still_worse(old, new):
            yield Change(
                trend.subject,
                trend.metric,
                "slower",
                last,
                first,
                before=old,
                after=new,
                ratio=new / old,
                series=trend.key,
            )


def rerun_result(
    change: Change, trend: Trend, old: float | None, new: float | None
) -> TriageResult:
    triaged = TriageResult(change.subject, change.metric, "confirmed", causes=[*change.causes])
    if old is None or (new is None and change.outcome != "failing"):
        return replace(triaged, verdict="unclear", causes=[])
    if new is None:
        return triaged
    suspected = abs((change.after or 0) - (change.before or 0))
    least = max(suspected / 2, abs(old) * trend.threshold)
    if change.outcome == "failing" or trend.sign * (new - old) < least:
        return replace(triaged, verdict="dismissed", causes=[])
    own = [cause for cause in change.causes if cause.kind not in ("environment", "machine")]
    return replace(triaged, ratio=new / old if min(old, new) > 0 else None, causes=own)
