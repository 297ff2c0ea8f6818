"""How far one run's samples scatter."""

import math
from statistics import quantiles


def log_spread(samples: list[float]) -> float:
    """Return the logarithm of the upper quartile over the lower."""
    if len(samples) < 2:
        return 0
    lower, _, upper = quantiles(samples, method="inclusive")
    return math.log(upper / lower)
