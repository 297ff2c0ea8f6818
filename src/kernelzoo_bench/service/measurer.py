"""Measure a commit into the history, on a card that nobody else is using."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..asv.project import AsvProject
from ..regression.triage.triage import NotMeasured, case_pattern
from ..schema.units import counted
from ..store.journal import SUFFIX, Contents, Journal
from ..workers.failures import ending
from .idle import IdlePolicy

_SOME_FAILED = 2
_MOST_REPEATS = 2


@dataclass(frozen=True)
class Measured:
    clean: bool
    """Whether every case ran, and was right."""
    summary: str


@dataclass(frozen=True)
class Measurer:
    project: AsvProject
    env_dir: Path
    idle_policy: IdlePolicy
    say: Callable[[str], None]

    def log_file(self, commit: str) -> Path:
        return self.project.env_dir / "logs" / f"{commit[:8]}.log"

    def wait_for_the_gpu(self) -> bool:
        """Return whether someone else was using it."""
        return self.idle_policy.wait(self.say)

    def complete(self, commit: str, patterns: Sequence[str]) -> Measured:
        """Measure what the commit lacks, and again whatever someone else disturbed."""
        self.wait_for_the_gpu()
        code = self._run(commit, patterns, only_missing=True)
        if code == _SOME_FAILED and self.wait_for_the_gpu():  # They may have had the memory.
            code = self._run(commit, patterns, only_missing=True)
        for _ in range(0 if self.idle_policy.shares else _MOST_REPEATS):
            if disturbed := self._disturbed(commit):
                self.say(
                    f"Another process disturbed {counted(len(disturbed), 'case')}; measuring again"
                )
                self.repeat(commit, [case_pattern(case) for case in disturbed])
        return Measured(code == 0, self._summary(commit, code))

    def repeat(self, commit: str, patterns: Sequence[str]) -> None:
        self.wait_for_the_gpu()
        self._run(commit, patterns, only_missing=False)

    def _run(self, commit: str, patterns: Sequence[str], only_missing: bool) -> int:
        request = {
            "parent": os.getpid(),
            "config": str(self.project.config_file),
            "env_dir": str(self.env_dir),
            "commit": commit,
            "bench": list(patterns),
            "only_missing": only_missing,
        }
        log = self.log_file(commit)
        log.parent.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-P", "-m", "kernelzoo_bench.asv.measuring.one_commit"]
        with log.open("ab+") as file:
            start, sent = file.tell(), json.dumps(request).encode()
            code = subprocess.run(command, input=sent, stdout=file, stderr=file).returncode
            if code not in (0, _SOME_FAILED):
                file.seek(start)
                output = file.read().decode(errors="replace")
                raise NotMeasured(_reason(output) if code == 1 else ending(code))
        return code

    def _journals(self, commit: str) -> list[Contents]:
        folder = self.project.results_dir / self.project.machine()
        paths = (folder / f"{commit[:8]}-{name}{SUFFIX}" for name in self.project.environment_names)
        return [Journal(path).read() for path in paths]

    def _disturbed(self, commit: str) -> list[str]:
        cases = (item for journal in self._journals(commit) for item in journal.cases.items())
        return sorted({name for name, m in cases if m.disturbed})

    def _summary(self, commit: str, code: int) -> str:
        journals = self._journals(commit)
        statuses = Counter(m.status for journal in journals for m in journal.cases.values())
        cards = {run.card_id for j in journals for run in j.measured_under.values() if run.card_id}
        where = ", card ".join([self.project.machine(), *sorted(cards)])
        tally = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
        see = f"; see {self.log_file(commit)}" if code else ""
        return f"measured on {where}: {tally or ('some failed' if code else 'ok')}{see}"


def _reason(output: str) -> str:
    """asv ends on a general remark, after the traceback that has the cause."""
    last = re.sub(r"^(\[.*?%\])?[\s·]*", "", output.strip().rpartition("\n")[2])
    raised = re.findall(r"(?m)^\s*([\w.]*(?:Error|Exception): .*)", output)
    return " ".join(dict.fromkeys([last, *raised[-1:]]))
