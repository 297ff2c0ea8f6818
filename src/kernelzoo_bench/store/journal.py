"""The journal beside each asv result file: every run's conditions and every case's raw samples.

It is JSON Lines and only ever grows, so neither a kill nor a second run can take back a finished
case. Its name does not end in `.json`, which keeps it out of asv's sight.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import convert

from ..schema.records import Conditions, Measurement
from ..schema.traces import Trace
from . import jsonl
from .jsonl import FORMAT, JournalError

__all__ = ["FORMAT", "SUFFIX", "Contents", "Journal", "JournalError"]

SUFFIX = ".runs.jsonl"


@dataclass
class Contents:
    conditions: Conditions | None = None
    """Those of the latest run."""
    cases: dict[str, Measurement] = field(default_factory=dict)
    """The latest measurement of each case."""
    measured_under: dict[str, Conditions] = field(default_factory=dict)
    """The conditions of each of those, since a commit can be measured in several runs."""
    traces: dict[str, Trace] = field(default_factory=dict)
    pending: set[str] = field(default_factory=set)
    """The cases measured by a run that ended before asv had stored them."""
    unreadable_lines: list[int] = field(default_factory=list)

    def copied_from(self, case: str) -> str | None:
        """Return the commit with the same package whose measurement this is, if there is one."""
        run = self.measured_under.get(case)
        return run.copied_from if run else None


@dataclass(frozen=True)
class Journal:
    path: Path

    @classmethod
    def beside(cls, result_file: Path) -> "Journal":
        return cls(result_file.with_name(result_file.name.removesuffix(".json") + SUFFIX))

    def kin(self, mentioning: str) -> Iterator["Journal"]:
        """Yield the other commits' journals of this machine and environment, last written first.

        Only those that hold the text `mentioning` are worth reading.
        """
        ending = self.path.name.partition("-")[2]
        paths = [
            path
            for path in self.path.parent.glob(f"*{SUFFIX}")
            if path != self.path and path.name.partition("-")[2] == ending and path.is_file()
        ]
        for path in sorted(paths, key=lambda path: (path.stat().st_mtime, path), reverse=True):
            if mentioning.encode() in path.read_bytes():
                yield Journal(path)

    @property
    def commit(self) -> str:
        """The first eight digits, as asv names its files."""
        return self.path.name.partition("-")[0]

    def add_run(self, conditions: Conditions) -> None:
        jsonl.append(self.path, {"run": asdict(conditions)})

    def add_case(self, measurement: Measurement) -> None:
        jsonl.append(self.path, {"case": asdict(measurement)})

    def add_trace(self, trace: Trace) -> None:
        jsonl.append(self.path, {"trace": asdict(trace)})

    def mark_stored(self, cases: list[str]) -> None:
        jsonl.append(self.path, {"stored": cases})

    def read(self, condensed: bool = False) -> Contents:
        """`condensed` keeps three of each list of samples, for a long history to fit in memory."""
        contents = Contents()
        contents.unreadable_lines = jsonl.replay(self.path, partial(_apply, contents, condensed))
        return contents


def _apply(contents: Contents, condensed: bool, entry: dict[str, Any]) -> None:
    if "run" in entry:
        contents.conditions = convert(entry["run"], Conditions)
    elif "case" in entry:
        measurement = convert(_condense(entry["case"]) if condensed else entry["case"], Measurement)
        name = str(measurement.case)
        contents.cases[name] = measurement
        contents.pending.add(name)
        if contents.conditions:
            contents.measured_under[name] = contents.conditions
    elif "trace" in entry:
        trace = convert(entry["trace"], Trace)
        contents.traces[str(trace.case)] = trace
    else:
        contents.pending.difference_update(entry["stored"])


def _condense(case: dict[str, Any]) -> dict[str, Any]:
    case["native_call_seconds"] = _quartiles(case.get("native_call_seconds", []))
    turns = case.get("peer_turns") or {"timings": {}}
    for timing in (*case["timings"].values(), *turns["timings"].values(), turns.get("alone") or {}):
        for name, value in timing.items():
            if isinstance(value, list):
                timing[name] = _quartiles(value)
    return case


def _quartiles(samples: list[float]) -> list[float]:
    if not samples:
        return samples
    ordered, last = sorted(samples), len(samples) - 1
    middle = (ordered[last // 2] + ordered[(last + 1) // 2]) / 2
    return [ordered[last // 4], middle, ordered[last - last // 4]]
