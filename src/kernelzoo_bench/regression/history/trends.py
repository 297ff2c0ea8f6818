"""One series, with what its benchmark's traits say about how to read it."""

import math
from collections.abc import Container, Mapping
from functools import cached_property
from typing import Any

from ...schema.metrics import (
    CONTROL_TRAIT,
    DEVICE_TIME,
    HOST_CLOCK_REPEATS_WITHIN,
    HOST_COST,
    PLAIN_TIME,
    PLAIN_VALUE,
    tracked_by,
)
from ...schema.records import is_cpu
from ...stats.change_points import LEAST_POINTS, Levels, exact_levels, noisy_levels
from ...store.results import Result, Series, SeriesId
from ...store.traits import UNKNOWN_DIRECTION
from ...suite.policy import Policy
from ..verdict import log_change

NOISE_DEVIATIONS = 3


def is_derived(key: SeriesId, traits: Mapping[str, Any]) -> bool:
    return bool(traits.get("kernel_case")) and not tracked_by(key.benchmark).judged


class Trend:
    def __init__(
        self,
        key: SeriesId,
        series: Series,
        traits: Mapping[str, Any],
        policy: Policy,
        line: Container[str],
    ) -> None:
        """`line` holds the commits that follow one another. Others came with a merge."""
        self.key, self.series, self.traits = key, series, traits
        self.derived = is_derived(key, traits)
        self.of_a_case = bool(traits.get("kernel_case")) and not self.derived
        self.subject = key.case if self.of_a_case else key.name
        first = next(iter(series))
        on_cpu = is_cpu(first.params.get("device"))
        if self.of_a_case:
            measured = first.journal.cases.get(key.case)
            wall_clock = measured.wall_clock if measured and measured.timings else None
            self.definition = tracked_by(
                key.benchmark, on_cpu, CONTROL_TRAIT in traits if wall_clock is None else wall_clock
            )
        else:
            self.definition = PLAIN_TIME if traits.get("unit") == "seconds" else PLAIN_VALUE
        self.metric = self.definition.name
        self.host_clock = bool(traits.get("host_clock")) or (on_cpu and self.derived)
        usual = HOST_COST if self.host_clock else DEVICE_TIME
        self.threshold = policy.thresholds.get(self.metric, policy.thresholds[usual.name])
        self.repeats_within = (
            HOST_CLOCK_REPEATS_WITHIN if self.host_clock else self.definition.repeats_within
        )
        self.sign = -1 if traits.get("higher_is_better") else 1
        """Times this, a rise is for the worse."""
        self.has_direction = UNKNOWN_DIRECTION not in traits
        values = {result: value for result, value in series.items() if value is not None}
        self.values = values if self.definition.exact else self._without_false_zeros(values)
        self.points: dict[Result, float] = {}
        """The values along the line, in which steps are looked for."""
        self.copies: dict[Result, Result] = {}
        """What only repeats the point before it, with that point. It says nothing of the noise."""
        self.merged: list[Result] = []
        """Those that are off the line."""
        for result, value in self.values.items():
            last = next(reversed(self.points), None)
            if result.commit not in line:
                self.merged.append(result)
            elif last and value == self.points[last] and self._is_copied(result):
                self.copies[result] = last
            else:
                self.points[result] = value
        # Logarithms need positive values, and a count that stays at zero is not a timing anyway.
        self.exact = self.definition.exact or min(self.values.values(), default=1) <= 0
        # What is known of the metric or the card can stand in for a series' own noise.
        self.long_enough = len(self.points) >= (2 if self.exact or self.of_a_case else LEAST_POINTS)

    def _is_copied(self, result: Result) -> bool:
        if self.definition.exact or not self.traits.get("kernel_case"):
            return False
        measured = result.journal.cases.get(self.key.case)
        of_earlier_peers = self.derived and measured and measured.peers_from
        return bool(of_earlier_peers or result.journal.copied_from(self.key.case))

    def _without_false_zeros(self, values: dict[Result, float]) -> dict[Result, float]:
        """Nothing takes no time, and one zero among other values is a fault of that run."""
        own = list(values.values())
        if not own or min(own) > 0 or max(own) <= 0:
            return values
        lone = [False, *(a > 0 < c for a, c in zip(own, own[2:], strict=False)), False]
        return {
            result: value
            for (result, value), alone in zip(values.items(), lone, strict=True)
            if value > 0 or not (self.definition.is_time or (alone and value == 0))
        }

    @cached_property
    def levels(self) -> Levels:
        """As the values alone show them."""
        values = list(self.points.values())
        if self.exact:
            floor = self.definition.exact_from
            return exact_levels(values, self.threshold, -math.inf if floor is None else floor)
        return noisy_levels(values, self.threshold)

    def worsening(self, before: float, after: float) -> float:
        """The logarithm of the change, positive for the worse."""
        floor = self.definition.exact_from or -math.inf
        return self.sign * log_change(max(before, floor), max(after, floor))

    def remains(self, before: float, after: float, now: float) -> bool:
        """Whether `now` still has enough of a worsening from `before` to `after` to count."""
        noise = min(NOISE_DEVIATIONS * (self.levels.noise or 0), self.worsening(before, after) / 2)
        return self.worsening(before, now) >= max(math.log1p(self.threshold), noise)

    def still_worse(self, before: float, after: float) -> bool:
        newest = next(reversed(self.points.values()))
        return self.worsening(before, after) > 0 and self.remains(before, after, newest)
