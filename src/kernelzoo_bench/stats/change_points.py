"""Steps in a series of positive values, judged by that series' own noise.

All work is on logarithms, so noise and steps are relative.

1. Candidates come from PELT, on a copy from which a running median has removed lone spikes.
2. A candidate stands if the levels on its two sides differ by the threshold and by more than the
   noise allows. The weakest is dropped until all stand.
3. The newest point has no successor to tell a step from a spike. It is a step if it lies 5% from
   the last level, and either beyond the noise or well outside the series' recent range.

The constants are tuned on the made-up series of `python -m validation synthetic`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]

LEAST_POINTS = 5
"""Fewer say nothing about their own noise."""
_PENALTY = 2.0
_STEP_TAIL = 0.002
_NEWEST_TAIL = 0.01
# One process on one card can be this far from the next, in a series that has yet to show it.
LONE_CHANGE = 0.05
_RECENT = 30
# The share of the largest deviations that the noise leaves out, and what that takes from a normal
# distribution's deviation.
_TRIMMED, _TRIMMED_SCALE = 0.1, 0.789
# A robust estimate of the noise is as uncertain as a plain one from this share of the points.
_EFFICIENCY = 0.6
# A quantile of the differences that hops do not reach, and its value in normal noise of 1.
_CALM_SHARE, _CALM_SCALE = 0.3, 0.545
_LEAST_NOISE = 1e-4
_SHORT, _CLIFF = 17, 20
# A point that has made less than this share of a step is not yet part of it.
_EARLY = 0.25
# PELT's time grows with the square of a level's length, so it sees this much at once.
_WINDOW, _WINDOW_MARGIN = 1000, 100


@dataclass(frozen=True)
class Step:
    index: int
    """Of the first point at the new level."""
    start: int
    """Of the first point at the old one."""
    end: int
    """Just after the last at the new one."""
    before: float
    after: float
    noise: float
    """The deviation of one point, as a fraction."""

    @property
    def ratio(self) -> float:
        return self.after / self.before if self.before else math.inf


@dataclass(frozen=True)
class Levels:
    edges: list[int]
    """The index at which each level starts, and then the number of points."""
    values: list[float]
    noise: float | None
    """None where the series is too short to tell."""

    @property
    def steps(self) -> list[Step]:
        edges, values = self.edges, self.values
        return [
            Step(edges[n], edges[n - 1], edges[n + 1], values[n - 1], values[n], self.noise or 0)
            for n in range(1, len(values))
        ]


def noisy_steps(values: Sequence[float], threshold: float) -> list[Step]:
    return noisy_levels(values, threshold).steps


def exact_steps(values: Sequence[float], threshold: float, floor: float = 0) -> list[Step]:
    return exact_levels(values, threshold, floor).steps


def noisy_levels(values: Sequence[float], threshold: float) -> Levels:
    if len(values) < LEAST_POINTS:
        return Levels([0], [], None)
    logs, least = np.log(values), math.log1p(threshold)
    lone = max(least, math.log1p(LONE_CHANGE))
    edges, noise = _segments(logs[:-1], least)
    if not _newest_stands_out(logs, edges, noise, lone):
        edges, noise = _segments(logs, least)
    else:
        if len(logs) > LEAST_POINTS and abs(logs[-1] - logs[-2]) < lone:
            earlier = _segments(logs[:-2], least)
            if _newest_stands_out(logs[:-1], *earlier, lone):  # The newest only confirms that one.
                edges, noise = earlier
        edges.append(len(logs))
    edges = _sharpened(logs, edges)
    return Levels(edges, np.exp(_levels(logs, edges)).tolist(), noise)


def exact_levels(values: Sequence[float], threshold: float, floor: float = 0) -> Levels:
    """For values without noise, which may be zero. Nothing below `floor` counts."""
    edges = [0] if values else []
    for index, value in enumerate(values):
        low, high = sorted((max(values[edges[-1]], floor), max(value, floor)))
        if high > low and high - low >= abs(low) * threshold:
            edges.append(index)
    return Levels([*edges, len(values)], [values[edge] for edge in edges], 0)


def _segments(logs: Values, least: float) -> tuple[list[int], float]:
    """Return the edges of the levels, with both ends, and the noise of a point."""
    # SciPy and ruptures take seconds to import, which a history of short series need not wait for.
    from scipy.ndimage import median_filter

    count = len(logs)
    # Differences give the noise before the levels are known, since a step spoils only one of them.
    noise = _deviation(_without_cliffs(np.diff(logs))) / math.sqrt(2)
    scaled = (median_filter(logs, 3, mode="mirror") - logs[0]) / max(noise, least / 4)
    edges = [0, *_candidates(scaled), count]
    level = cache(lambda start, end: np.median(logs[start:end]))
    # Any point could have been the candidate.
    critical = _critical(count, _STEP_TAIL / count)
    while True:
        sizes, jumps = np.diff(edges), np.abs(np.diff([level(*ends) for ends in pairwise(edges)]))
        allowed = critical * noise * np.sqrt(1 / sizes[:-1] + 1 / sizes[1:])
        strengths = jumps / np.maximum(allowed, least)
        if not strengths.size or strengths.min() >= 1:
            return edges, noise
        del edges[1 + int(strengths.argmin())]


def _critical(points: int, tail: float) -> float:
    from scipy.special import stdtrit

    return float(-stdtrit(max(2, _EFFICIENCY * points), tail))


def _sharpened(logs: Values, edges: list[int]) -> list[int]:
    """Move each step to where the values cross from its old level to its new one.

    A spike just before a step draws it early. One that only the newest point proved can be late.
    """
    moved = list(edges)
    for n, (old, new) in enumerate(pairwise(_levels(logs, edges)), 1):
        shares = (logs[moved[n - 1] : edges[n + 1]] - old) / (new - old or 1)
        edge = edges[n] - moved[n - 1]
        while len(shares) - edge > 2 and shares[edge] < _EARLY:
            edge += 1
        while edge > 2 and shares[edge - 1] > 1 - _EARLY:
            edge -= 1
        moved[n] = moved[n - 1] + edge
    return moved


def _without_cliffs(differences: Values) -> Values:
    """A short series' trimming has no room for a second step. A spike is two cliffs, and stays."""
    if len(differences) >= _SHORT:
        return differences
    cliffs = np.abs(differences) > _CLIFF * np.median(np.abs(differences))
    # The ends count as cliffs, so that one has three steady points before it and two after.
    near = np.convolve(np.concatenate([[1, 1], cliffs, [1, 0]]), np.ones(5), "valid")
    calm: Values = differences[~(cliffs & (near == 1))]
    return calm


def _candidates(scaled: Values) -> list[int]:
    from ruptures import KernelCPD

    count, found = len(scaled), []
    for start in range(0, count, _WINDOW):
        first = max(0, start - _WINDOW_MARGIN)
        detector = KernelCPD("linear", min_size=2)
        detector.fit(scaled[first : start + _WINDOW + _WINDOW_MARGIN])
        edges = [first + int(edge) for edge in detector.predict(pen=_PENALTY * math.log(count))]
        found += [edge for edge in edges[:-1] if start <= edge < start + _WINDOW]
    return found


def _newest_stands_out(logs: Values, edges: list[int], noise: float, least: float) -> bool:
    past = logs[:-1]
    level = past[max(edges[-2], len(past) - _RECENT) :]
    change = float(logs[-1] - np.median(level))
    critical = _critical(len(past), _NEWEST_TAIL)
    allowed = critical * noise * math.sqrt(1 + 1 / len(level))

    def runner_up(values: Values) -> float:
        """The furthest is left out, or a single bad day would hide the steps after it."""
        return float(np.sort(np.sign(change) * values[-_RECENT:])[-2])

    # Real noise has longer tails than Student's, and the series shows how long.
    beyond_noise = max(allowed, runner_up(_residuals(past, edges)) + noise)
    # A series that hops between two cards has a large noise, but never leaves its range.
    calm_noise = float(np.quantile(np.abs(np.diff(past)), _CALM_SHARE)) / _CALM_SCALE
    beyond_range = runner_up(past - np.median(level)) + max(least, calm_noise)
    return bool(abs(change) >= max(least, min(beyond_noise, beyond_range)))


def _levels(logs: Values, edges: list[int]) -> Values:
    return np.array([np.median(logs[start:end]) for start, end in pairwise(edges)])


def _residuals(logs: Values, edges: list[int]) -> Values:
    return logs - np.repeat(_levels(logs, edges), np.diff(edges))


def _deviation(deviations: Values) -> float:
    kept = np.sort(deviations**2)[: len(deviations) - math.ceil(_TRIMMED * len(deviations))]
    return max(math.sqrt(kept.mean()) / _TRIMMED_SCALE, _LEAST_NOISE)
