from kernelzoo_bench.regression.controls import control_moved
from kernelzoo_bench.schema.records import EAGER, Measurement, Timing

from ..made_up import case


def measured(seconds):
    return Measurement(case(), "ok", timings={EAGER: Timing([seconds], [], 0, 0.0)})


def test_a_baseline_of_zero_tells_nothing():
    zero, one, two = map(measured, (0.0, 1.0, 2.0))
    assert control_moved(2, [zero], [one], host_cost=False) is None
    assert control_moved(2, [one], [zero], host_cost=False) is None
    assert control_moved(2, [zero, zero, one], [two], host_cost=False) is True
