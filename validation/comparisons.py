"""On a GPU: what `asv run` and `asv compare` make of planted commits."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import combinations
from pathlib import Path

from kernelzoo_bench.measure import peer_choice
from kernelzoo_bench.store.journal import SUFFIX, Journal

from . import plants
from .checks import REPOSITORY
from .gpu import SPINS

_LEAST_COMPARISONS = 200
_NORMS = r"\.RMSNorm\(|\.RMSNormTraining\("


class _Clone:
    """The project's config with results of its own, so that no planted commit's are kept."""

    def __init__(self, folder: Path) -> None:
        settings = json.loads((REPOSITORY.path / "asv.conf.json").read_text())
        settings |= {"repo": str(REPOSITORY.path), "branches": ["HEAD"]}
        settings["benchmark_dir"] = str(REPOSITORY.path / settings["benchmark_dir"])
        (folder / "asv.conf.json").write_text(json.dumps(settings))
        self.folder = folder

    def asv(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        """No verdict depends on the peers, and they take most of a run."""
        command = [sys.executable, "-m", "asv", *arguments]
        environ = os.environ | {peer_choice.VARIABLE: "none", "COLUMNS": "120"}
        return subprocess.run(command, cwd=self.folder, env=environ, capture_output=True, text=True)

    def measure(self, commit: str, cases: str) -> int:
        """`cases` matches a case's name, which has no method in it. Return how many there were."""
        start = time.monotonic()
        done = self.asv("run", f"{commit}^!", "-b", cases.replace(r"\(", r"\.track_\w+\("))
        if done.returncode:
            raise RuntimeError(done.stdout + done.stderr)
        count = len(self.journal(commit).read().cases)
        print(f"{commit[:8]}: {count} cases in {time.monotonic() - start:.0f} s.", flush=True)
        return count

    def journal(self, commit: str) -> Journal:
        (file,) = self.folder.glob(f"results/*/{commit[:8]}*{SUFFIX}")
        return Journal(file)

    def marks(self, base: str, head: str) -> tuple[dict[str, str], bool]:
        """Return the mark of each case's latency, and whether the comparison failed."""
        done = self.asv("compare", base, head, "--no-only-changed")
        rows = re.findall(r"(?m)^\| (.) .*\| (\S+)\.track_latency(\(.*\))", done.stdout)
        marks = {suite + params: mark for mark, suite, params in rows if mark != "x"}
        return marks, done.returncode != 0


def run(sizes: list[str], keep: Path | None) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        clone, base = _Clone(keep or Path(scratch)), REPOSITORY.commit("HEAD")
        every = "|".join([_NORMS, *(SPINS[size][1] for size in sizes)])
        count = clone.measure(base, every)
        passed = [_prefetch(clone, base), _unchanged(clone, base, every, count)]
        return all([*passed, _slowdowns(clone, base, sizes)])


def _prefetch(clone: _Clone, base: str) -> bool:
    head = plants.plant(REPOSITORY, base, plants.SMALL_PREFETCH, plants.TWO_STAGES)
    clone.measure(head, _NORMS)
    done = clone.asv("compare", base, head)
    print(done.stdout, f"It exited {done.returncode}.", flush=True)
    return done.returncode == 1


def _unchanged(clone: _Clone, base: str, cases: str, count: int) -> bool:
    """Measure commits that only add a comment, and compare every two of them."""
    commits = [base]
    while count * len(pairs := list(combinations(commits, 2))) < _LEAST_COMPARISONS:
        commits.append(plants.plant(REPOSITORY, commits[-1], plants.COMMENT))
        clone.measure(commits[-1], cases)
    compared = [clone.marks(*pair) for pair in pairs]
    marks = Counter(mark for own, _ in compared for mark in own.values())
    alarms, failed = marks["+"] + marks["-"], sum(failed for _, failed in compared)
    print(f"Unchanged code: {alarms} alarms in {marks.total()} latencies: {dict(marks)}.")
    print(f"By any metric, {failed} of {len(pairs)} commands failed.", flush=True)
    return not (alarms or failed)


def _slowdowns(clone: _Clone, base: str, sizes: list[str]) -> bool:
    from .truth import slowdowns, summarize

    heads = {plants.plant(REPOSITORY, base, plants.spin(SPINS[size][0])): size for size in sizes}
    for head, size in heads.items():
        clone.measure(head, SPINS[size][1])
    results = []
    for head in heads:  # After all runs, since this process then holds the card.
        marks, measured = clone.marks(base, head)[0], clone.journal(head).read().cases
        truth = slowdowns(base, head, [measured[name].case for name in marks])
        (clone.folder / f"{head[:8]}-truth.json").write_text(json.dumps(truth))
        results += [(rise, marks[name] == "+") for name, rise in truth.items()]
    return summarize(results, least_share=0.9)
