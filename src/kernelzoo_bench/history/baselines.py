"""Whether a change in our time also shows in what was timed beside it, and so is the machine's."""

import math
from collections.abc import Iterable
from statistics import median

from .records import EAGER, Measurement


def baseline_moved(
    ratio: float, before: Iterable[Measurement], after: Iterable[Measurement], host_cost: bool
) -> bool | None:
    """Whether one moved at least half as far as `ratio`, or None where nothing can tell."""
    old, new = (_baselines(side, host_cost) for side in (before, after))
    shared = old.keys() & new.keys()
    if not shared or ratio == 1:
        return None
    return any(math.log(new[name] / old[name]) / math.log(ratio) >= 0.5 for name in shared)


def _baselines(measurements: Iterable[Measurement], host_cost: bool) -> dict[str, float]:
    """Hosts that agree on `Tensor.add_` can differ threefold in a backward pass."""
    found: dict[str, list[float]] = {}
    for measurement in measurements:
        if eager := measurement.timings.get(EAGER):
            own = {EAGER: eager.latency_seconds}
            if host_cost:
                own = {EAGER: eager.host_seconds, "native": measurement.native_call_seconds}
            for name, samples in own.items():
                if samples and (time := median(samples)):
                    found.setdefault(name, []).append(time)
    return {name: median(times) for name, times in found.items()}
