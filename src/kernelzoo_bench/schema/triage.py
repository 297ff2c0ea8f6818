"""What measuring a suspected regression again has shown."""

from dataclasses import dataclass, field
from typing import Literal

from .comparisons import Cause

TriageVerdict = Literal["confirmed", "dismissed", "unclear"]


@dataclass(frozen=True)
class TriageResult:
    """For one metric of one case. A failure has an empty metric."""

    case: str
    metric: str
    verdict: TriageVerdict
    ratio: float | None = None
    causes: list[Cause] = field(default_factory=list)


@dataclass(frozen=True)
class TriageRecord:
    """Suspected regressions between two commits, measured again."""

    environment: str
    good: str
    bad: str
    results: list[TriageResult]
    culprits: list[str] = field(default_factory=list)
    """The commit that brought what is confirmed, or those that hide it, oldest first."""
    crept: bool = False
    """Whether the culprit is only where half of the regression is reached."""
