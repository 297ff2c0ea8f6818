"""What `kernelzoo watch` has queued, done and found out on one machine.

It lies with that machine's results, so that whoever has those can go on where it stopped.
"""

import time
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from msgspec import convert

from . import lines
from .causes import Cause

NAME = "watch.jsonl"

Verdict = Literal["confirmed", "dismissed", "unclear"]


@dataclass(frozen=True)
class Ruling:
    """On one figure of one case. A failure has no figure."""

    case: str
    figure: str
    verdict: Verdict
    ratio: float | None = None
    causes: list[Cause] = field(default_factory=list)


@dataclass(frozen=True)
class Inquiry:
    """Suspected regressions between two commits, measured again."""

    environment: str
    good: str
    bad: str
    rulings: list[Ruling]
    culprits: list[str] = field(default_factory=list)
    """The commit that brought what is confirmed, or those that hide it, oldest first."""
    crept: bool = False
    """Whether the culprit is only where half of the regression is reached."""


@dataclass
class Watched:
    tips: dict[str, str] = field(default_factory=dict)
    """Where each branch was when its commits were last queued."""
    queued: set[str] = field(default_factory=set)
    measured: set[str] = field(default_factory=set)
    failures: dict[str, list[str]] = field(default_factory=dict)
    """Why each attempt at a commit came to nothing."""
    failed_at: dict[str, float] = field(default_factory=dict)
    """When the last of those was, in seconds since 1970."""
    inquiries: list[Inquiry] = field(default_factory=list)
    unreadable_lines: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class WatchLog:
    path: Path

    @classmethod
    def of(cls, results_dir: Path, machine: str) -> Self:
        return cls(results_dir / machine / NAME)

    def add_queued(self, tips: dict[str, str], commits: list[str]) -> None:
        lines.append(self.path, {"tips": tips, "queued": commits})

    def add_measured(self, commit: str) -> None:
        lines.append(self.path, {"measured": commit})

    def add_failure(self, commit: str, reason: str) -> None:
        lines.append(self.path, {"failed": commit, "reason": reason, "at": round(time.time())})

    def add_inquiry(self, inquiry: Inquiry) -> None:
        lines.append(self.path, {"inquiry": asdict(inquiry)})

    def read(self) -> Watched:
        watched = Watched()
        watched.unreadable_lines = lines.replay(self.path, partial(_apply, watched))
        return watched


def _apply(watched: Watched, entry: dict[str, Any]) -> None:
    if "queued" in entry:
        watched.queued.update(convert(entry["queued"], list[str]))
        watched.tips.update(convert(entry["tips"], dict[str, str]))
    elif "measured" in entry:
        watched.measured.add(entry["measured"])
        watched.failures.pop(entry["measured"], None)
    elif "failed" in entry:
        reason, watched.failed_at[entry["failed"]] = str(entry["reason"]), float(entry["at"])
        watched.failures.setdefault(entry["failed"], []).append(reason)
    else:
        watched.inquiries.append(convert(entry["inquiry"], Inquiry))
