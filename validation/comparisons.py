"""On a GPU: what `asv run` and `asv compare` make of planted commits."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from kernelzoo_bench.store.journal import SUFFIX, Journal

from . import plants
from .checks import REPOSITORY
from .gpu import SPINS

_UNCHANGED_RUNS = 5


class _Clone:
    """The project's config with results of its own, so that no planted commit's are kept."""

    def __init__(self, folder: Path) -> None:
        settings = json.loads((REPOSITORY.path / "asv.conf.json").read_text())
        settings |= {"repo": str(REPOSITORY.path), "branches": ["HEAD"]}
        settings["benchmark_dir"] = str(REPOSITORY.path / settings["benchmark_dir"])
        (folder / "asv.conf.json").write_text(json.dumps(settings))
        self.folder = folder

    def asv(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = [sys.executable, "-m", "asv", *arguments]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)

    def measure(self, commit: str, cases: str) -> None:
        """`cases` matches a case's name, which has no method in it."""
        pattern = cases.replace(r"\(", r"\.track_latency\(")
        if (done := self.asv("run", f"{commit}^!", "-b", pattern)).returncode:
            raise RuntimeError(done.stdout + done.stderr)

    def marks(self, base: str, head: str) -> dict[str, str]:
        listed = self.asv("compare", base, head, "--no-only-changed").stdout
        rows = re.findall(r"(?m)^\| (.) .*\| (\S+)\.track_latency(\(.*\))", listed)
        return {suite + params: mark for mark, suite, params in rows if mark != "x"}


def run(sizes: list[str]) -> bool:
    from .truth import slowdowns

    base = REPOSITORY.commit("HEAD")
    with tempfile.TemporaryDirectory() as scratch:
        clone, every = _Clone(Path(scratch)), "|".join(SPINS[size][1] for size in sizes)
        norms = r"RMSNorm\(|RMSNormTraining\("
        prefetch = plants.plant(REPOSITORY, base, plants.SMALL_PREFETCH, plants.TWO_STAGES)
        clone.measure(base, f"{every}|{norms}")
        clone.measure(prefetch, norms)
        done = clone.asv("compare", base, prefetch)
        print(done.stdout, flush=True)

        unchanged, last = list[str](), base
        for _ in range(_UNCHANGED_RUNS):
            before, last = last, plants.plant(REPOSITORY, last, plants.COMMENT)
            clone.measure(last, every)
            unchanged += clone.marks(before, last).values()
        alarms = sum(mark in "+-" for mark in unchanged)
        print(f"Unchanged code: {alarms} alarms in {len(unchanged)} comparisons.", flush=True)

        heads = {plants.plant(REPOSITORY, base, plants.spin(SPINS[s][0])): s for s in sizes}
        for head, size in heads.items():
            clone.measure(head, SPINS[size][1])
        subtle = []
        for head in heads:  # After all runs, since this process then holds the card.
            (file,) = clone.folder.glob(f"results/*/{head[:8]}*{SUFFIX}")
            marks, measured = clone.marks(base, head), Journal(file).read().cases
            truth = slowdowns(base, head, [measured[name].case for name in marks])
            subtle += [marks[name] == "+" for name, rise in truth.items() if 0.03 <= rise < 0.05]
    print(f"Slowdowns of 3% to 5%: {sum(subtle)} of {len(subtle)} caught.")
    return done.returncode == 1 and not alarms and sum(subtle) >= 0.9 * len(subtle) > 0
