"""How long a case is timed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    """In a round, each implementation gives one sample."""

    rounds: int = 21
    warm_up_rounds: int | None = None
    """None warms up until the times are steady."""


FULL = Effort()
QUICK = Effort(rounds=3, warm_up_rounds=0)
