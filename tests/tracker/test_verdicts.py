import math

import pytest

from kernelzoo_bench.asv.verdicts import Key, Side, judge

BENCHMARKS = {
    "Op.track_latency": {"unit": "seconds", "kernel_case": True},
    "Op.track_speedup": {"unit": "x", "kernel_case": True, "higher_is_better": True},
    "Op.track_peak_memory": {"unit": "bytes", "kernel_case": True},
}


def marks(on_cpu=False, **pairs):
    before, after = (
        {Key(f"Op.track_{name}", "(1)", "env"): Side(pair[side]) for name, pair in pairs.items()}
        for side in (0, 1)
    )
    verdicts = judge(before, after, BENCHMARKS, factor=1.1, use_stats=True, on_cpu=on_cpu)
    return [verdict.mark for verdict in verdicts]


def test_on_a_cpu_a_time_counts_only_if_eager_did_not_move_with_it():
    assert marks(on_cpu=True, latency=(1, 2), speedup=(3, 3)) == ["~", ""]
    assert marks(on_cpu=True, latency=(1, 2), speedup=(3, 1.5)) == ["+", "+"]
    assert marks(on_cpu=True, latency=(1, 2)) == ["+"]
    assert marks(on_cpu=True, peak_memory=(10, 12)) == ["+"]


def test_device_time_is_judged_alone():
    assert marks(latency=(1, 1.2), speedup=(3, 3)) == ["+", ""]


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
