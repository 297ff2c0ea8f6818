"""Run `kernelzoo check` as a user would, and read its JSON."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelzoo_bench.cli.main import main
from kernelzoo_bench.store.git import Repository

REPOSITORY = Repository(Path(__file__).parents[1])
_COMMAND = "import sys; from kernelzoo_bench.cli.main import main; sys.exit(main())"


@dataclass(frozen=True)
class Check:
    report: dict[str, Any]
    seconds: float

    @property
    def compared(self) -> list[dict[str, Any]]:
        return [case for case in self.report["cases"] if case["outcome"] != "not compared"]

    def judgements(self, *metrics: str) -> dict[str, dict[str, Any]]:
        return {
            case["name"]: judgement
            for case in self.compared
            for judgement in case["judgements"]
            if judgement["figure"] in metrics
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

    def check(self, name: str, base: str, head: str, *options: str, fresh: bool = False) -> Check:
        """Unless `fresh`, it runs in this process, and checks share the wait for torch's import."""
        with tempfile.TemporaryDirectory() as scratch, chdir(REPOSITORY.path):
            report, log = ((self.keep or Path(scratch)) / f"{name}.{e}" for e in ("json", "log"))
            report.unlink(missing_ok=True)
            arguments = ["check", base, head, "-v", "--json", str(report), *options]
            start = time.perf_counter()
            with log.open("w") as file, redirect_stdout(file), redirect_stderr(file):
                if fresh:
                    command = [sys.executable, "-c", _COMMAND, *arguments]
                    subprocess.run(command, stdout=file, stderr=file)
                else:
                    main(arguments)
            if not report.exists():
                raise RuntimeError(f"the check of {name} gave no report:\n{log.read_text()}")
            check = Check(json.loads(report.read_text()), time.perf_counter() - start)
        print(f"{name}, {check.seconds:.0f} s. {check.report['summary']}", flush=True)
        return check
