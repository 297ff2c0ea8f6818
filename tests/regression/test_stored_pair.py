import math
from functools import partial

import pytest

from kernelzoo_bench.asv.benchmark import KernelBenchmark, WallClockBenchmark
from kernelzoo_bench.asv.commands.comparison_table import is_lower
from kernelzoo_bench.regression.rules.stored_pair import (
    CellChange,
    CellKey,
    StoredValue,
    excused,
    judge,
)
from kernelzoo_bench.schema.records import EAGER, OURS, CaseId, Measurement, Timing
from kernelzoo_bench.store.journal import Contents

BENCHMARKS = {
    "Op.track_latency": {"unit": "seconds", "kernel_case": True},
    "Op.track_speedup": {"unit": "x", "kernel_case": True, "higher_is_better": True},
    "Op.track_peak_memory": {"unit": "bytes", "kernel_case": True},
    "Op.track_ceiling_share": vars(KernelBenchmark.track_ceiling_share),
}


def marks(on_cpu=False, benchmarks=BENCHMARKS, **pairs):
    before, after = (
        {
            CellKey(f"Op.track_{name}", "(1)", "env"): StoredValue(pair[side])
            for name, pair in pairs.items()
        }
        for side in (0, 1)
    )
    changes = judge(
        before,
        after,
        benchmarks,
        factor=1.1,
        is_lower=partial(is_lower, use_stats=True),
        on_cpu=on_cpu,
    )
    return [change.mark for change in changes]


def test_on_a_cpu_a_time_counts_only_if_eager_did_not_move_with_it():
    assert marks(on_cpu=True, latency=(1, 2), speedup=(3, 3)) == ["~", ""]
    assert marks(on_cpu=True, latency=(1, 2), speedup=(3, 1.5)) == ["+", "+"]
    assert marks(on_cpu=True, latency=(1, 2)) == ["+"]
    assert marks(on_cpu=True, peak_memory=(10, 12)) == ["+"]


def test_device_time_is_judged_alone():
    assert marks(latency=(1, 1.2), speedup=(3, 3)) == ["+", ""]


def test_a_share_of_the_ceiling_counts_only_if_the_latency_changed():
    assert marks(ceiling_share=(90, 79), latency=(1, 1)) == ["~", ""]
    assert marks(ceiling_share=(90, 75), latency=(1, 1.2)) == ["+", "+"]


def test_a_speedup_in_device_time_counts_only_if_the_latency_changed():
    assert marks(latency=(1, 1), speedup=(15, 12)) == ["", "~"]
    assert marks(latency=(1, 1.25), speedup=(15, 12)) == ["+", "+"]
    assert marks(on_cpu=True, latency=(1, 1), speedup=(3, 1.5)) == ["", "+"]
    in_a_loop = BENCHMARKS | {"Op.track_latency": vars(WallClockBenchmark.track_latency)}
    assert marks(benchmarks=in_a_loop, latency=(1, 1), speedup=(15, 12)) == ["", "+"]


def journal(ours, eager, wall_clock):
    timings = {
        name: Timing([time], [] if wall_clock else [time], 0, 0)
        for name, time in {OURS: ours, EAGER: eager}.items()
    }
    measurement = Measurement(
        CaseId("Op", {"n": 1}, "1.1"),
        "ok",
        timings=timings,
        native_call_seconds=[] if wall_clock else [1.0],
        wall_clock=wall_clock,
    )
    return Contents(cases={"Op(1)": measurement})


@pytest.mark.parametrize(
    ("method", "wall_clock", "ours", "eager", "expected"),
    [
        ("track_host_cost", False, 3, 2.4, "~"),
        ("track_host_cost", False, 3, 1.3, "+"),
        ("track_latency", False, 3, 3, "+"),
        ("track_latency", True, 1.5, 1.3, "~"),
        ("track_latency", True, 1.5, 1.1, "+"),
        ("track_speedup", True, 0.99, 0.8, "+"),
        ("track_peak_memory", True, 1.5, 1.5, "+"),
    ],
)
def test_on_a_gpu_a_slower_host_is_no_regression(method, wall_clock, ours, eager, expected):
    journals = {"env": (journal(1, 1, wall_clock), journal(ours, eager, wall_clock))}
    change = CellChange(CellKey(f"Op.{method}", "(1)", "env"), StoredValue(), StoredValue(), "+")
    assert excused(change, journals, vars(getattr(KernelBenchmark, method))).mark == expected


@pytest.mark.parametrize(
    ("pair", "expected"),
    [
        ((0, 512), ["+"]),
        ((0, 0), [""]),
        ((1, None), ["!"]),
        ((math.nan, None), ["!"]),
        ((None, 1), ["*"]),
        ((None, None), ["x"]),
        ((math.nan, 1), ["x"]),
        ((math.nan, math.nan), []),
    ],
)
def test_zeros_failures_and_skips(pair, expected):
    assert marks(peak_memory=pair) == expected
