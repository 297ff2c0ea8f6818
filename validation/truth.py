"""How much slower a planted commit really is, found in a way that shares little with the check.

One process imports both packages, captures both on the same inputs, and replays them in turn.
"""

import importlib.util
import math
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from types import ModuleType

from tabulate import tabulate

from kernelzoo_bench.asv.project import load_project
from kernelzoo_bench.case import Case, Draw
from kernelzoo_bench.measure import process, timers
from kernelzoo_bench.measure.harness import buffers_for
from kernelzoo_bench.schema.records import CaseId
from kernelzoo_bench.suite.discovery import load_suites
from kernelzoo_bench.suite.sides import prepare_side

from .checks import REPOSITORY

_CAPTURES = 3
_ROUNDS = 7
# Kept until exit, since a package imports some of its modules only when a case needs them.
_COPIES = tempfile.TemporaryDirectory()


def slowdowns(base: str, head: str, cases: Sequence[CaseId]) -> dict[str, float]:
    """Return each case's rise in device time, as a fraction."""
    device = process.start("kernelzoo")[0]
    suites = load_suites(REPOSITORY.path / "benchmarks")
    found = {}
    packages = [_import(commit) for commit in (base, head)]
    for case_id in cases:
        sides: list[Case] = []
        for sys.modules["kernelzoo"] in packages:
            case = suites[case_id.suite]().case(*case_id.params.values())
            assert isinstance(case, Case)
            sides.append(case)
        inputs = sides[0].inputs(Draw(device))
        buffers = buffers_for(sides[0], inputs, device)
        if not sides[0].overwrites:
            buffers.stop_restoring()
        ratios = []
        for capture in range(_CAPTURES):
            graphs = {}
            for side in (capture % 2, 1 - capture % 2):
                run = sides[side].runner(sides[side].ours)
                run(*buffers.sets[0])
                graphs[str(side)] = timers.Graph(run, buffers)
            times = timers.device_times(graphs, 1 + _ROUNDS)
            ratios += [math.log(b / a) for a, b in zip(times["0"], times["1"], strict=True)][1:]
        found[str(case_id)] = math.expm1(median(ratios))
        del graphs, buffers, inputs
        process.clean_up(device)
    return found


def summarize(results: Sequence[tuple[float, bool]], least_share: float) -> bool:
    """Each result is a true slowdown, and whether it was reported. All above 5% must be."""
    bands = {"below 1%": (-1, 0.01), "1% to 3%": (0.01, 0.03), "3% to 5%": (0.03, 0.05)}
    bands["above 5%"] = (0.05, math.inf)
    caught = {
        band: [c for t, c in results if low <= t < high] for band, (low, high) in bands.items()
    }
    rows = [(band, len(own), sum(own)) for band, own in caught.items()]
    print(tabulate(rows, ["true slowdown", "cases", "reported slower"]), flush=True)
    subtle = caught["3% to 5%"]
    return bool(subtle) and sum(subtle) >= least_share * len(subtle) and all(caught["above 5%"])


def _import(commit: str) -> ModuleType:
    project = load_project(REPOSITORY.path / "asv.conf.json")
    side = prepare_side(project, commit, Path(_COPIES.name), print).installed
    name = f"kernelzoo_{side.digest}"  # Triton's cache keys can depend on it.
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, side.root / "kernelzoo/__init__.py")
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
