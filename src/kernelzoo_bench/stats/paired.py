"""Student's interval for the ratio of two times, from pairs of processes that took turns."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, median, stdev
from typing import Self

from ..schema.pairs import Pair, Reading

# Pairs can agree more closely by chance than any timer here resolves.
_LEAST_DEVIATION = 5e-4


@dataclass(frozen=True)
class Estimate:
    """The logarithm of head's time over base's."""

    mean: float
    deviation: float
    """Of one pair. The pair is the unit, since a process's samples share its luck."""
    pairs: int

    @classmethod
    def of(cls, pairs: Sequence[Pair], field: str) -> Self | None:
        """Return None unless at least two pairs have that field of `Reading`."""
        values = [value for pair in pairs if (value := _log_ratio(pair, field)) is not None]
        if len(values) < 2:
            return None
        return cls(fmean(values), max(stdev(values), _LEAST_DEVIATION), len(values))

    @property
    def error(self) -> float:
        return self.deviation / math.sqrt(self.pairs)

    def margin(self, tail: float) -> float:
        """Return how far the mean is from the truth, on one side, with probability `tail`."""
        from scipy.special import stdtrit  # Every asv command would otherwise wait for it.

        return -float(stdtrit(self.pairs - 1, tail)) * self.error


def typical(readings: Iterable[list[Reading]], field: str) -> float:
    return float(median(getattr(reading, field) for own in readings for reading in own))


def _log_ratio(pair: Pair, field: str) -> float | None:
    """The median over the turns, so that one disturbed turn changes nothing."""
    turns = zip(pair.base, pair.head, strict=True)
    seconds = [(getattr(base, field), getattr(head, field)) for base, head in turns]
    ratios = [math.log(head / base) for base, head in seconds if base and head]
    return median(ratios) if ratios else None
