"""Whether a change in our time also shows in a control, and so is the machine's doing.

A control is something that no commit changes, timed beside ours: eager PyTorch or `Tensor.add_`.
"""

import math
from collections.abc import Iterable
from statistics import median

from ..schema.records import EAGER, Measurement


def control_moved(
    ratio: float, before: Iterable[Measurement], after: Iterable[Measurement], host_cost: bool
) -> bool | None:
    """Whether a control moved at least half as far as `ratio`, in logarithms; None if none ran."""
    old, new = (_controls(side, host_cost) for side in (before, after))
    shared = old.keys() & new.keys()
    if not shared or ratio == 1:
        return None
    return any(math.log(new[name] / old[name]) / math.log(ratio) >= 0.5 for name in shared)


def _controls(measurements: Iterable[Measurement], host_cost: bool) -> dict[str, float]:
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
