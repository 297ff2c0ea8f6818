"""How long `asv publish` takes, and in how much memory, as the history grows."""

import os
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

from kernelzoo_bench.schema.records import CaseId, Param

from .histories import MadeUp

_SERIES = 300
_SERIES_PER_CASE = 8
_CASES_PER_OP = 4
_COMMITS_PER_STEP = 250
_LIMITS = {"seconds": 60, "MB": 1000, "front page KB": 500}
_NOISE_ALLOWANCE = 1.2


def run(sizes: list[int]) -> bool:
    rows, fine = [], True
    for journals in (True, False):
        own = [_publish(commits, journals) for commits in sizes]
        for commits, (seconds, megabytes, front) in zip(sizes, own, strict=True):
            growth = commits / sizes[0] * _NOISE_ALLOWANCE
            fine &= seconds <= growth * own[0][0] and megabytes <= growth * own[0][1]
            fine &= front < _LIMITS["front page KB"]
            fine &= commits > 1000 or (seconds < _LIMITS["seconds"] and megabytes < _LIMITS["MB"])
            rows.append(
                ("kernel cases" if journals else "plain asv", commits, seconds, megabytes, front)
            )
    print(tabulate(rows, ["results", "commits", *_LIMITS], floatfmt=".0f"))
    return fine


def _publish(commits: int, journals: bool) -> tuple[float, float, float]:
    ops = -(-_SERIES // (_CASES_PER_OP * (_SERIES_PER_CASE if journals else 1)))
    rows: list[Param] = [4**n for n in range(_CASES_PER_OP)]
    suites = {f"bench_{n % 5}.Op{n}": {"rows": rows} for n in range(ops)}

    def slowdown(number: int, case: CaseId) -> float:
        """Each op keeps slowing and recovering, at commits of its own."""
        offset = 17 * int(case.suite.partition("Op")[2])
        return 1.1 if (number + offset) // _COMMITS_PER_STEP % 2 else 1

    with tempfile.TemporaryDirectory() as scratch:
        project = MadeUp(Path(scratch), suites).commit([f"Change {n}" for n in range(commits)])
        project.measure(range(commits), slowdown, journals=journals)
        command = [sys.executable, "-m", "asv", "publish", "--config", f"{scratch}/asv.conf.json"]
        started = time.monotonic()
        _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
        seconds = time.monotonic() - started
        if status:
            raise RuntimeError("`asv publish` failed")
        front = Path(scratch, "html", "index.html").stat().st_size
    return seconds, usage.ru_maxrss * 1024 / 1e6, front / 1e3
