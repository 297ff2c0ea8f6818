"""One series, with what its benchmark's traits say about how to read it."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from .judgements import FP32_ROUNDING
from .policy import TRACKED, Policy, latency_figure
from .records import is_cpu
from .results import Series, SeriesId
from .steps import LEAST_POINTS, Levels, exact_levels, noisy_levels

_EXACT_FLOORS = {"peak_memory": 0.0, "error": FP32_ROUNDING}


def is_derived(key: SeriesId, traits: Mapping[str, Any]) -> bool:
    return bool(traits.get("kernel_case")) and key.benchmark.rpartition(".")[2] not in TRACKED


class Reading:
    def __init__(
        self, key: SeriesId, series: Series, traits: Mapping[str, Any], policy: Policy
    ) -> None:
        self.key, self.series, self.traits = key, series, traits
        self.derived = is_derived(key, traits)
        self.of_a_case = bool(traits.get("kernel_case")) and not self.derived
        self.subject = key.case if self.of_a_case else key.name
        on_cpu = is_cpu(next(iter(series)).params.get("device"))
        self.figure = TRACKED[key.benchmark.rpartition(".")[2]] if self.of_a_case else "value"
        if self.figure == "device_time":
            self.figure = latency_figure(on_cpu, wall_clock="witness" in traits)
        elif self.figure == "value" and traits.get("unit") == "seconds":
            self.figure = "time"
        usual = "host_cost" if traits.get("host_clock") else "device_time"
        self.threshold = policy.thresholds.get(self.figure, policy.thresholds[usual])
        self.sign = -1 if traits.get("higher_is_better") else 1
        """Times this, a rise is for the worse."""
        self.points = {result: value for result, value in series.items() if value is not None}
        # Logarithms need positive figures, and a count that touches zero is not a timing anyway.
        self.exact = self.figure in _EXACT_FLOORS or min(self.points.values(), default=1) <= 0
        self.long_enough = len(self.points) >= (2 if self.exact else LEAST_POINTS)

    @cached_property
    def levels(self) -> Levels:
        values = list(self.points.values())
        if self.exact:
            return exact_levels(values, self.threshold, _EXACT_FLOORS.get(self.figure, -math.inf))
        return noisy_levels(values, self.threshold)

    def still_worse(self, before: float, after: float) -> bool:
        """Whether the newest point has at least half of a worsening from `before` to `after`."""
        newest = next(reversed(self.points.values()))
        return self.sign * (after - before) > 0 <= self.sign * (newest - (before + after) / 2)
