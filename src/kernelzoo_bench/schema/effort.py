"""How long a case is timed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    """In a round, each implementation gives one sample."""

    rounds: int = 21
    warm_up_rounds: int | None = None
    """None warms up until the times are steady."""
    tracked: bool = False
    """Whether it is for a history, where the peers run at only some commits and seconds count."""


FULL = Effort()
TRACKED = Effort(tracked=True)
QUICK = Effort(rounds=3, warm_up_rounds=0)
