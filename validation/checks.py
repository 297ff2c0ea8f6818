"""Run `kernelzoo check` as a user would, and read its JSON."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelzoo_bench.revisions import Repository

REPOSITORY = Repository(Path(__file__).parents[1])
_COMMAND = "import sys; from kernelzoo_bench.cli.main import main; sys.exit(main())"


@dataclass(frozen=True)
class Check:
    report: dict[str, Any]
    seconds: float

    @property
    def compared(self) -> list[dict[str, Any]]:
        return [case for case in self.report["cases"] if case["outcome"] != "not compared"]

    def judgements(self, *figures: str) -> dict[str, dict[str, Any]]:
        return {
            case["name"]: judgement
            for case in self.compared
            for judgement in case["judgements"]
            if judgement["figure"] in figures
        }

    def findings(self) -> list[str]:
        return [
            f"{finding['outcome']}: {finding['title']}: {'; '.join(finding['causes'])}"
            for finding in self.report["findings"]
        ]


@dataclass(frozen=True)
class Runner:
    keep: Path | None
    """A folder for the reports."""

    def check(self, name: str, base: str, head: str, *options: str) -> Check:
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-c", _COMMAND, "check", base, head, "--format=json", "-v", *options],
            cwd=REPOSITORY.path,
            capture_output=True,
            text=True,
        )
        seconds = time.perf_counter() - start
        if not done.stdout:
            raise RuntimeError(f"the check of {name} ended with {done.returncode}:\n{done.stderr}")
        if self.keep:
            (self.keep / f"{name}.json").write_text(done.stdout)
            (self.keep / f"{name}.log").write_text(done.stderr)
        check = Check(json.loads(done.stdout), seconds)
        print(f"{name}, {seconds:.0f} s. {check.report['summary']}", flush=True)
        return check
