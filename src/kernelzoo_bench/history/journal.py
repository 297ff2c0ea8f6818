"""The journal beside each asv result file: every run's conditions and every case's raw figures.

It is JSON Lines and only ever grows, so neither a kill nor a second run can take back a finished
case. Its name does not end in `.json`, which keeps it out of asv's sight.
"""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .records import Conditions, Measurement
from .traces import Trace

FORMAT = 1
SUFFIX = ".runs.jsonl"


class JournalError(Exception):
    pass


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


@dataclass(frozen=True)
class Journal:
    path: Path

    @classmethod
    def beside(cls, result_file: Path) -> "Journal":
        return cls(result_file.with_name(result_file.name.removesuffix(".json") + SUFFIX))

    def add_run(self, conditions: Conditions) -> None:
        self._append({"run": asdict(conditions)})

    def add_case(self, measurement: Measurement) -> None:
        self._append({"case": asdict(measurement)})

    def add_trace(self, trace: Trace) -> None:
        self._append({"trace": asdict(trace)})

    def mark_stored(self, cases: list[str]) -> None:
        self._append({"stored": cases})

    def read(self) -> Contents:
        contents = Contents()
        lines = self.path.read_bytes().splitlines() if self.path.exists() else []
        for number, line in enumerate(lines, 1):
            try:
                self._apply(json.loads(line), contents)
            except (ValueError, KeyError, TypeError, AttributeError):
                contents.unreadable_lines.append(number)
        return contents

    def _apply(self, entry: dict[str, Any], contents: Contents) -> None:
        if entry["format"] > FORMAT:
            raise JournalError(
                f"{self.path} is in format {entry['format']}, and this kernelzoo reads up to "
                f"{FORMAT}; upgrade kernelzoo"
            )
        if "run" in entry:
            contents.conditions = Conditions.from_json(entry["run"])
        elif "case" in entry:
            measurement = Measurement.from_json(entry["case"])
            contents.cases[str(measurement.case)] = measurement
            contents.pending.add(str(measurement.case))
            if contents.conditions:
                contents.measured_under[str(measurement.case)] = contents.conditions
        elif "trace" in entry:
            trace = Trace.from_json(entry["trace"])
            contents.traces[str(trace.case)] = trace
        else:
            contents.pending.difference_update(entry["stored"])

    def _append(self, entry: dict[str, Any]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        line = json.dumps({"format": FORMAT, **entry}, separators=(",", ":")).encode() + b"\n"
        with self.path.open("ab+") as file:
            if file.tell():
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":  # A killed run's torn line must not swallow this one.
                    line = b"\n" + line
            file.write(line)
