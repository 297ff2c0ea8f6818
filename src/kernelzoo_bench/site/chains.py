"""One line for many series, whichever of them each run measured."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import pairwise
from math import exp, log

from ..regression.history.trends import Trend
from ..store.results import Result


def chained(trends: Iterable[Trend], place: Callable[[Result], int]) -> dict[Result, float]:
    """Return the geometric mean of the series at each run, oldest first.

    A series counts with its last value until it is measured again, and with its first before it
    starts. So the line moves only when a series does, and never because other cases ran.
    """
    moves: dict[Result, float] = defaultdict(float)
    total, count = 0.0, 0
    for trend in trends:
        points = [(result, log(value)) for result, value in trend.points.items() if value > 0]
        if points:
            total, count = total + points[0][1], count + 1
            for (_, old), (result, new) in pairwise([points[0], *points]):
                moves[result] += new - old
    line = {}
    for result in sorted(moves, key=place):
        total += moves[result]
        line[result] = exp(total / count)
    return line
