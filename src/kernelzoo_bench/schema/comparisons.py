"""What a check finds out about one case."""

from dataclasses import dataclass, field
from typing import Literal

from .records import CaseId, Status
from .traces import Trace

BASE, HEAD = 0, 1
Verdict = Literal["slower", "faster", "unchanged", "undecided"]
Outcome = Verdict | Literal["wrong", "failing", "fixed", "not compared"]


@dataclass(frozen=True)
class Cause:
    kind: str
    subject: str
    """The kernel or function that it is about. Causes with one subject make one finding."""
    text: str


@dataclass(frozen=True)
class Version:
    name: str
    commit: str | None = None
    subject: str = ""

    def __str__(self) -> str:
        short = (self.commit or "")[:8]
        named = short and not self.name.startswith(short[:4])
        _, pinned, pins = self.name.partition(" with ")
        return f"{self.name} ({short})" if named else short + pinned + pins if short else self.name


@dataclass(frozen=True)
class Examination:
    """All that is exact about one side of a case."""

    status: Status
    reason: str = ""
    error: float = 0
    peak_bytes: int = 0
    trace: Trace | None = None
    compiled: Trace | None = None
    """Its kernels as a GPU would get them, where there is none."""
    caveat: str = ""


@dataclass(frozen=True)
class Failure:
    """A side that broke while it was being timed."""

    side: int
    reason: str


@dataclass(frozen=True)
class Judgement:
    metric: str
    verdict: Verdict
    """For memory, error and compiled code, "slower" stands for worse."""
    base: float | None = None
    head: float | None = None
    ratio: float | None = None
    interval: tuple[float, float] | None = None
    detectable: float | None = None
    """The smallest rise, as a fraction, that these samples would have reported 19 times in 20."""
    pairs: int = 0
    open: bool = False
    """Whether more samples could settle it."""
    causes: list[Cause] = field(default_factory=list)
    accepted: str | None = None
    """The config's reason for accepting it."""

    @property
    def fails(self) -> bool:
        return self.verdict == "slower" and self.accepted is None


@dataclass(frozen=True)
class Comparison:
    case: CaseId
    outcome: Outcome
    reason: str
    judgements: list[Judgement]
    base: Examination
    head: Examination

    @property
    def fails(self) -> bool:
        return self.outcome in ("wrong", "failing") or any(j.fails for j in self.judgements)
