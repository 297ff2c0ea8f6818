import math

from kernelzoo_bench.regression.controls import control_changes
from kernelzoo_bench.schema.records import EAGER, Measurement, Timing

from ..made_up import case


def measured(seconds, looped=False):
    timings = {EAGER: Timing([seconds], [3 * seconds], 0, 0.0, looped)}
    return Measurement(case(), "ok", timings=timings, native_call_seconds=[1.0])


def test_a_baseline_of_zero_tells_nothing():
    zero, one, two = map(measured, (0.0, 1.0, 2.0))
    assert control_changes("device_time", [zero], [one]) == []
    assert control_changes("device_time", [one], [zero]) == []
    assert control_changes("device_time", [zero, zero, one], [two]) == [math.log(2)]


def test_a_baseline_that_waits_for_the_host_says_nothing_of_the_card():
    sides = [measured(1.0, looped=True)], [measured(2.0, looped=True)]
    assert control_changes("device_time", *sides) == []
    assert control_changes("host_time", *sides) == [math.log(2), 0]
