from kernelzoo_bench.history.baselines import baseline_moved
from kernelzoo_bench.history.records import EAGER, Measurement, Timing

from .made_up import case


def measured(seconds):
    return Measurement(case(), "ok", timings={EAGER: Timing([seconds], [], 0, 0.0)})


def test_a_baseline_of_zero_tells_nothing():
    zero, one, two = map(measured, (0.0, 1.0, 2.0))
    assert baseline_moved(2, [zero], [one], host_cost=False) is None
    assert baseline_moved(2, [one], [zero], host_cost=False) is None
    assert baseline_moved(2, [zero, zero, one], [two], host_cost=False) is True
