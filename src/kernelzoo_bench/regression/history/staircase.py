"""A series as levels and the steps between them, and the verdict on any two of its points.

A step is looked for where the change-point test proposes one, and between single runs. The history
lists the steps, and a comparison of two commits reads the same ones, so they cannot disagree.
"""

import math
from bisect import bisect_right
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from statistics import median

from ...stats.change_points import LONE_CHANGE
from ...store.results import Result
from .evidence import Judged, Level, Scales
from .shifts import SuiteShifts
from .trends import NOISE_DEVIATIONS, Trend

# Device time is precise enough to be held against more runs than the last. That finds a step that
# crept in, or that another card's run lies in the middle of.
_LOOK_BACK = 10


class Staircase:
    def __init__(self, trend: Trend, shifts: SuiteShifts) -> None:
        self.trend, self.scales = trend, Scales(trend, shifts)
        self._results, self._values = list(trend.points), list(trend.points.values())
        self._index = {result: number for number, result in enumerate(self._results)}

    @cached_property
    def edges(self) -> list[int]:
        """The index at which each level starts, and then the number of points."""
        return sorted({0, *self.trend.levels.edges, *self._jumps, len(self._values)})

    @cached_property
    def levels(self) -> list[Level]:
        typical = (lambda values: values[0]) if self.trend.exact else median
        return [
            Level(self._results[start:end], typical(self._values[start:end]))
            for start, end in pairwise(self.edges)
        ]

    @cached_property
    def steps(self) -> list[Judged]:
        """One between each two levels."""
        found, detected = [], set(self.trend.levels.edges)
        for edge, (before, after) in zip(self.edges[1:], pairwise(self.levels), strict=False):
            jump = self._jumps.get(edge)
            step = self.scales.judge(before, after, detected=True) if edge in detected else jump
            assert step
            found.append(jump if jump and jump.moved and not step.moved else step)
        return found

    def level_of(self, result: Result) -> int | None:
        index = self._index.get(self.trend.copies.get(result, result))
        return None if index is None else bisect_right(self.edges, index) - 1

    def point(self, result: Result) -> Level:
        return Level([result], self.trend.values[result])

    def between_levels(self, before: int, after: int) -> Judged:
        if abs(after - before) != 1:
            return self.scales.judge(self.levels[before], self.levels[after])
        return self.steps[before] if after > before else _reversed(self.steps[after])

    def between(self, base: Result, head: Result, other: "Staircase | None" = None) -> Judged:
        """`other` is the staircase that has `base`, if that is on another branch."""
        own = other or self
        pair = self.scales.judge(own.point(base), self.point(head))
        before, after = own.level_of(base), self.level_of(head)
        if before is None or after is None or pair.evidence.code == "identical":
            return pair
        if other:
            whole = self.scales.judge(other.levels[before], self.levels[after])
        elif before != after:
            whole = self.between_levels(before, after)
        else:  # The series shows no step, so one of the two is a spike.
            return replace(pair, verdict="undecided") if pair.moved else pair
        # A plain series' undecided step is one that its own noise has already been asked about.
        open_to_more = self.trend.of_a_case or abs(after - before) != 1
        if whole.verdict == pair.verdict or (whole.verdict == "undecided" and open_to_more):
            return pair
        if pair.moved:
            return replace(pair, verdict="undecided")
        return whole if whole.moved else pair

    @cached_property
    def _jumps(self) -> dict[int, Judged]:
        """The steps between single runs, by the index of the later."""
        trend, count = self.trend, len(self._values)
        if trend.exact:
            return {}
        found, start, detected = {}, 0, set(trend.levels.edges)
        short = trend.levels.noise is None
        for index in range(1, count):
            jump = self._clear_jump(index, start) if short or trend.of_a_case else None
            if not jump and (short or index == count - 1):
                jump = self._possible_jump(index, start)
            if jump:
                found[index] = jump
            if jump or index in detected:
                start = index
        return found

    def _clear_jump(self, index: int, start: int) -> Judged | None:
        trend, new = self.trend, self._values[index]
        back = _LOOK_BACK if trend.definition.kind == "device_time" else 1
        least = 1 + max(trend.threshold, trend.repeats_within[0])
        for earlier in range(index - 1, max(start, index - back) - 1, -1):
            old = self._values[earlier]
            if max(old, new) >= least * min(old, new):
                judged = self._judge(earlier, index)
                if judged.moved and not self._is_spike(earlier, index, judged):
                    return judged
        return None

    def _possible_jump(self, index: int, start: int) -> Judged | None:
        """One that is too small to be sure of, and large enough to be worth measuring again."""
        trend, noise = self.trend, self.trend.levels.noise
        if self.scales.code(self._results[index - 1], self._results[index]) == "recompiled":
            noise = None  # Other kernels are a reason of their own to expect another level.
        least = (
            NOISE_DEVIATIONS * noise if noise else 0 if trend.of_a_case else math.log1p(LONE_CHANGE)
        )
        usual = median(self._values[start:index]) if noise else self._values[index - 1]
        if abs(math.log(self._values[index] / usual)) < max(least, math.log1p(trend.threshold)):
            return None
        judged = self._judge(index - 1, index)
        if abs(judged.evidence.change) < math.log1p(trend.threshold):
            return None
        if self._is_spike(index - 1, index, judged):
            return None
        return replace(judged, verdict="undecided") if judged.moved else judged

    def _judge(self, earlier: int, index: int) -> Judged:
        return self.scales.judge(
            self.point(self._results[earlier]), self.point(self._results[index])
        )

    def _is_spike(self, earlier: int, index: int, judged: Judged) -> bool:
        """Whether a repeat of either run looks like the other, with the kernels the same in all."""
        if judged.evidence.code == "recompiled":
            return False
        values, results = self._values, self._results
        old, new = values[earlier], values[index]
        return any(
            0 <= beside < len(values)
            and abs(values[beside] - other) < abs(new - old) / 2
            and self.scales.may_repeat(results[own], results[beside])
            for own, beside, other in ((index, index + 1, old), (earlier, earlier - 1, new))
        )


def _reversed(step: Judged) -> Judged:
    evidence = replace(step.evidence, change=-step.evidence.change, control=-step.evidence.control)
    step = replace(step, before=step.after, after=step.before, evidence=evidence)
    if not step.moved:
        return step
    return replace(step, verdict="faster" if step.verdict == "slower" else "slower")
