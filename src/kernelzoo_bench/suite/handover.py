"""How measurements pass from the plugin to benchmark processes, and from either to asv."""

import math
from typing import Any

JOURNAL_VARIABLE = "KERNELZOO_JOURNAL"

Tracked = float | dict[str, Any]


def tracked(samples: list[float]) -> Tracked:
    if len(samples) > 1:
        # asv computes a median, an interval and significance only from this shape.
        return {"samples": [float(f"{sample:.5g}") for sample in samples], "number": 1}
    return samples[0] if samples else math.nan
