"""What `kernelzoo watch` has queued, done and found out on one machine.

It lies with that machine's results, so that whoever has those can go on where it stopped.
"""

import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

from msgspec import convert

from ..schema.stored_names import from_stored, to_stored
from ..schema.triage import TriageRecord
from . import jsonl

NAME = "watch.jsonl"


@dataclass
class WatchState:
    tips: dict[str, str] = field(default_factory=dict)
    """Where each branch was when its commits were last queued."""
    queued: set[str] = field(default_factory=set)
    measured: set[str] = field(default_factory=set)
    failures: dict[str, list[str]] = field(default_factory=dict)
    """Why each attempt at a commit came to nothing."""
    failed_at: dict[str, float] = field(default_factory=dict)
    """When the last of those was, in seconds since 1970."""
    triage_records: list[TriageRecord] = field(default_factory=list)
    unreadable_lines: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class WatchLog:
    path: Path

    @classmethod
    def of(cls, results_dir: Path, machine: str) -> Self:
        return cls(results_dir / machine / NAME)

    def add_queued(self, tips: dict[str, str], commits: list[str]) -> None:
        jsonl.append(self.path, {"tips": tips, "queued": commits})

    def add_measured(self, commit: str) -> None:
        jsonl.append(self.path, {"measured": commit})

    def add_failure(self, commit: str, reason: str) -> None:
        jsonl.append(self.path, {"failed": commit, "reason": reason, "at": round(time.time())})

    def add_triage(self, record: TriageRecord) -> None:
        jsonl.append(self.path, {"inquiry": to_stored(record)})

    def read(self) -> WatchState:
        watched = WatchState()
        watched.unreadable_lines = jsonl.replay(self.path, partial(_apply, watched))
        return watched


def _apply(watched: WatchState, entry: dict[str, Any]) -> None:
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
        record = from_stored(entry["inquiry"])
        record["results"] = [from_stored(result) for result in record["results"]]
        watched.triage_records.append(convert(record, TriageRecord))
