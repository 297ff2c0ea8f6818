"""The one rule for "did this get worse, and was it the code?".

Every command gathers what evidence it has and asks here. A check has pairs of processes
(`check/judge.py`). Everything else has stored results (`history/evidence.py`).
"""

import math
from dataclasses import dataclass
from typing import Literal

from ..schema.comparisons import Outcome, Verdict
from ..schema.records import Status

Answer = Verdict | Literal["environment"]
Code = Literal["identical", "recompiled", "other"]
"""The two packages are the same files; or other kernels ran; or neither is known to hold."""

_UNCHANGED_WITHIN = 1.5


@dataclass(frozen=True)
class Evidence:
    """Sizes are logarithms of ratios."""

    change: float
    """Positive for the worse."""
    margin: float = 0
    """The most that noise could have made of no change."""
    doubt: float = 0
    """How much more than `change` noise could be hiding."""
    control: float = 0
    """The change in something that no commit affects, measured beside it."""
    code: Code = "other"

    @property
    def explained(self) -> float:
        """How much of the change is the machine's. A control that moved far less is only noise."""
        size, along = abs(self.change), self.control * math.copysign(1, self.change)
        return min(size, along) if along >= size / 2 else 0


def decide(evidence: Evidence, threshold: float) -> Answer:
    """`threshold` is the smallest change that matters, as a fraction."""
    size, least = abs(evidence.change), math.log1p(threshold)
    if evidence.code == "identical":
        return "unchanged" if size < least else "environment"
    if size < least:
        narrow = size + evidence.doubt < math.log1p(_UNCHANGED_WITHIN * threshold)
        return "unchanged" if narrow else "undecided"
    own = size - evidence.explained
    if own >= least and own > evidence.margin:
        return "slower" if evidence.change > 0 else "faster"
    if evidence.explained and (own < least or evidence.code != "recompiled"):
        return "environment"
    return "undecided"


def log_change(before: float, after: float) -> float:
    """The logarithm of after over before, extended to zero and to negative values."""
    smaller = min(abs(before), abs(after))
    if before == after:
        return 0
    size = math.log1p(abs(after - before) / smaller) if smaller else math.inf
    return math.copysign(size, after - before)


def by_status(base: Status, head: Status) -> Outcome | None:
    """Return the outcome where a side did not run, or None if both did and can be compared."""
    if head == "wrong":
        return "wrong"
    if head == "failed" or (base, head) == ("ok", "skipped"):
        return "failing"
    if head == "skipped" or base == "skipped":
        return "not compared"
    return None if base == "ok" else "fixed"
