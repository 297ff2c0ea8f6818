"""Shifts that most of a suite shares. They stand in for a control in plain asv results.

Hosted CI runners share a name but not a speed. A run on another kind of host moves every timing,
each by an amount of its own, and a later run on that kind moves them alike again.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ...stats.change_points import Values
from ...store.results import Result
from .trends import Trend

_LEAST_SERIES = 8
_LEAST_SHIFT = math.log1p(0.03)
_REMEMBERED_RUNS = 200


@dataclass(frozen=True)
class Shift:
    change: float
    """The logarithm of the median timing's ratio."""
    alike: list[Result]
    """Earlier runs at the level that it leads to. There are none if that level is new."""


class SuiteShifts:
    def __init__(self, results: Sequence[Result], trends: Sequence[Trend]) -> None:
        self._results, self._index = results, {result: n for n, result in enumerate(results)}
        self._trends = [t for t in trends if is_plain_timing(t)]
        self._found: dict[tuple[Result, Result], Shift | None] = {}
        self._distances: dict[int, tuple[NDArray[np.intp], Values]] = {}

    def between(self, before: Result, after: Result) -> Shift | None:
        if len(self._trends) < _LEAST_SERIES or not {before, after} <= self._index.keys():
            return None
        if (before, after) not in self._found:
            self._found[before, after] = self._shift(self._index[before], self._index[after])
        return self._found[before, after]

    @cached_property
    def _logs(self) -> Values:
        """A row for each run, with NaN for what it lacks."""
        logs = np.full((len(self._results), len(self._trends)), np.nan)
        for column, trend in enumerate(self._trends):
            logs[[self._index[r] for r in trend.values], column] = np.log([*trend.values.values()])
        return logs

    def _differences(self, before: int, after: int) -> Values | None:
        both = self._logs[after] - self._logs[before]
        known: Values = both[~np.isnan(both)]
        return known if len(known) >= _LEAST_SERIES else None

    def _shift(self, before: int, after: int) -> Shift | None:
        moved = self._differences(before, after)
        if moved is None or abs(change := float(np.median(moved))) < _LEAST_SHIFT:
            return None
        if after not in self._distances:
            self._distances[after] = self._distances_to(after)
        rows, distances = self._distances[after]
        near = distances < np.median(np.abs(moved)) / 2
        has_left = np.cumsum(~near) > 0
        return Shift(change, [self._results[row] for row in rows[near & has_left]])

    def _distances_to(self, run: int) -> tuple[NDArray[np.intp], Values]:
        """Return the runs before it, latest first, and how far each one's timings are from its."""
        rows = np.arange(run - 1, max(-1, run - _REMEMBERED_RUNS), -1)
        apart = np.abs(self._logs[rows] - self._logs[run])
        comparable = np.sum(~np.isnan(apart), axis=1) >= _LEAST_SERIES
        return rows[comparable], np.nanmedian(apart[comparable], axis=1)


def is_plain_timing(trend: Trend) -> bool:
    return trend.definition.is_time and not (trend.traits.get("kernel_case") or trend.exact)
