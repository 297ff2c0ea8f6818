"""On a busy CPU: unchanged code stays quiet, doubled time does not, and a spill is still seen."""

import multiprocessing
import os
import random
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

from kernelzoo_bench.workers.tether import die_with

from . import plants
from .checks import REPOSITORY, Runner

_CASES = ("-b", r"\.RMSNorm\(", "-p", "rows=1,4,16,64,128", "-p", "width=1024,4096")


def run(runner: Runner) -> bool:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    base = REPOSITORY.commit("HEAD")
    same, twice, spill = (
        plants.plant(REPOSITORY, base, edit)
        for edit in (plants.COMMENT, plants.TWICE, plants.SPILL)
    )
    checks = {"idle": runner.check("cpu-idle", base, same, *_CASES)}
    with _noise():
        checks["busy"] = runner.check("cpu-busy", base, same, *_CASES)
        doubled = runner.check("cpu-busy-doubled", base, twice, *_CASES).judgements("cpu_time")
    for name, check in checks.items():
        widths = [j["interval"][1] / j["ratio"] - 1 for j in check.judgements("cpu_time").values()]
        print(f"Unchanged code, {name}: the median interval is ±{median(widths):.0%}.")
    caught = [judgement["verdict"] == "slower" for judgement in doubled.values()]
    print(f"Doubled time, busy: {sum(caught)} of {len(caught)} caught.")
    findings = runner.check("cpu-spill", base, spill, "-b", r"\.RMSNormTraining\(16384").findings()
    print(*findings, sep="\n")
    quiet = not any(check.findings() for check in checks.values())
    return quiet and all(caught) and any(re.search(r"spills 0 → \d+", f) for f in findings)


@contextmanager
def _noise() -> Iterator[None]:
    """Two processes for each core, each working and resting at random."""
    count = 2 * len(os.sched_getaffinity(0))
    hogs = [multiprocessing.Process(target=_hog, args=(os.getpid(), n)) for n in range(count)]
    for hog in hogs:
        hog.start()
    try:
        yield
    finally:
        for hog in hogs:
            hog.kill()
            hog.join()


def _hog(parent: int, seed: int) -> None:
    die_with(parent)
    draw, memory = random.Random(seed), bytearray(32 << 20)
    while True:
        end = time.perf_counter() + draw.expovariate(1 / 0.1)
        while time.perf_counter() < end:
            memory.reverse()
        time.sleep(draw.expovariate(1 / 0.1))
