"""One series, with what its benchmark's traits say about how to read it."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ..schema.metrics import (
    CONTROL_TRAIT,
    DEVICE_TIME,
    HOST_COST,
    PLAIN_TIME,
    PLAIN_VALUE,
    tracked_by,
)
from ..schema.records import is_cpu
from ..stats.change_points import LEAST_POINTS, Levels, exact_levels, noisy_levels
from ..store.results import Series, SeriesId
from ..suite.policy import Policy


def is_derived(key: SeriesId, traits: Mapping[str, Any]) -> bool:
    return bool(traits.get("kernel_case")) and not tracked_by(key.benchmark).judged


class Trend:
    def __init__(
        self, key: SeriesId, series: Series, traits: Mapping[str, Any], policy: Policy
    ) -> None:
        self.key, self.series, self.traits = key, series, traits
        self.derived = is_derived(key, traits)
        self.of_a_case = bool(traits.get("kernel_case")) and not self.derived
        self.subject = key.case if self.of_a_case else key.name
        on_cpu = is_cpu(next(iter(series)).params.get("device"))
        if self.of_a_case:
            self.definition = tracked_by(key.benchmark, on_cpu, CONTROL_TRAIT in traits)
        else:
            self.definition = PLAIN_TIME if traits.get("unit") == "seconds" else PLAIN_VALUE
        self.metric = self.definition.name
        usual = HOST_COST if traits.get("host_clock") else DEVICE_TIME
        self.threshold = policy.thresholds.get(self.metric, policy.thresholds[usual.name])
        self.sign = -1 if traits.get("higher_is_better") else 1
        """Times this, a rise is for the worse."""
        self.points = {result: value for result, value in series.items() if value is not None}
        # Logarithms need positive values, and a count that touches zero is not a timing anyway.
        self.exact = self.definition.exact or min(self.points.values(), default=1) <= 0
        self.long_enough = len(self.points) >= (2 if self.exact else LEAST_POINTS)

    @cached_property
    def levels(self) -> Levels:
        values = list(self.points.values())
        if self.exact:
            floor = self.definition.exact_from
            return exact_levels(values, self.threshold, -math.inf if floor is None else floor)
        return noisy_levels(values, self.threshold)

    def still_worse(self, before: float, after: float) -> bool:
        """Whether the newest point has at least half of a worsening from `before` to `after`."""
        newest = next(reversed(self.points.values()))
        return self.sign * (after - before) > 0 <= self.sign * (newest - (before + after) / 2)
