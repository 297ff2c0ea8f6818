"""Traces, and a measurer with known noise, for the verdicts to be tested without a clock."""

import math
import random
from dataclasses import replace
from pathlib import Path

import pytest

from kernelzoo_bench.regression.check.result import CheckResult
from kernelzoo_bench.regression.check.sampling import check
from kernelzoo_bench.schema.comparisons import Examination, Version
from kernelzoo_bench.schema.pairs import Pair, Reading
from kernelzoo_bench.schema.records import CardState, CaseId, Conditions, Measurement, Timing
from kernelzoo_bench.schema.traces import Binary, Kernel, Trace
from kernelzoo_bench.suite.policy import Policy

GPU = Conditions("2026-01-01T00:00:00+00:00", "A GPU", "A CPU", {})
BINARY = Binary("abc", {"num_warps": "4", "BLOCK": "64"}, 96, 0, 1024, 400)


def outside_data(name):
    folder = Path(__file__).parents[2] / "shared" / "data" / name
    if not folder.exists():
        pytest.skip(f"the public data set {name} is not beside this checkout")
    return folder


def case(rows=1):
    return CaseId("bench.Norm", {"rows": rows}, "1.1")


def kernel(name="norm_bwd", seconds=1e-5, **changes):
    binary = replace(BINARY, **{"digest": "def", **changes}) if changes else BINARY
    return Kernel(name, 1, seconds, [8, 1, 1], binary)


def trace(*kernels, **fields):
    fields = {"buffers": 1, "buffer_bytes": 4096} | fields
    return Trace(case(), kernels=list(kernels or [kernel()]), **fields)


def examined(*kernels, **fields):
    usual = {"status": "ok", "error": 1e-3, "peak_bytes": 4096, "trace": trace(*kernels)}
    return Examination(**usual | fields)


class Simulated:
    """Each process has its own luck, which all of its readings share."""

    def __init__(self, *, ratio=1.0, host=1.0, baseline=1.0, luck=0.005, seed=0, **sides):
        self.ratios, self.random, self.requests = (ratio, host, baseline), random.Random(seed), []
        self.luck = luck if callable(luck) else lambda case, draw: draw.gauss(0, luck)
        self.sides = [sides.get("base") or examined(), sides.get("head") or examined()]
        self.conditions = sides.get("conditions", GPU)

    def examine(self, cases):
        return self.conditions, {str(case): self.sides for case in cases}

    def time(self, cases, pairs, turns):
        self.requests.append(cases)
        return {
            str(case): [
                Pair(*(self._process(case, r, turns, baseline) for r in ((1, 1, 1), self.ratios)))
                for _ in range(pairs)
            ]
            for case, baseline in cases
        }

    def _process(self, case, ratios, turns, baseline):
        luck = math.exp(self.luck(case, self.random))
        readings = []
        for _ in range(turns):
            latency, host, eager = (1e-5 * r * luck * self.random.gauss(1, 0.001) for r in ratios)
            on_gpu = self.conditions is GPU
            readings.append(Reading(latency, host if on_gpu else None, eager if baseline else None))
        return readings


def report(measurer, count=1, subject="", **settings):
    policy = Policy.from_settings(settings)
    checked = check(measurer, [case(n) for n in range(count)], policy, lambda text: None)
    versions = Version("main", "a" * 40), Version("HEAD", "b" * 40, subject)
    return CheckResult(
        *versions, checked.conditions, policy, checked.comparisons, checked.pairs, []
    )


def judgement(report, metric):
    return next(j for j in report.comparisons[0].judgements if j.metric == metric)


CONDITIONS = Conditions("2026-01-01T00:00:00+00:00", "A GPU", "A CPU", {}, card=CardState())


def measured(rows=1, **microseconds):
    timings = {n: Timing([t * 1e-6] * 3, [8e-6] * 3, 0, 1e-3) for n, t in microseconds.items()}
    return Measurement(
        CaseId("toy.Op", {"rows": rows}, "1"),
        "ok",
        timings=timings,
        bytes_moved=3_000_000,
        floor_seconds=1e-6,
        native_call_seconds=[4e-6] * 3,
        card=CardState(),
    )
