import pytest

from kernelzoo_bench.schema.records import Measurement, Timing
from validation import shapes

from ..made_up import case, kernel, trace


def measured(**seconds):
    timings = {name: Timing([each] * 3, [], 0, 0.0) for name, each in seconds.items()}
    return Measurement(case(), "ok", timings=timings, absent_peers={"liger": "not installed"})


@pytest.mark.parametrize(
    ("eager", "compiled", "fine", "lead"),
    [
        (3, 0.96, True, "0.96× compile"),
        (3, 0.94, False, "0.94× compile"),
        (0.5, 2, False, "0.50× eager"),
    ],
)
def test_a_size_is_judged_against_its_fastest_rival(eager, compiled, fine, lead):
    verdict = shapes.judge_speed(measured(ours=1, eager=eager, compile=compiled))
    assert verdict == (fine, f"1000000.0 µs, {lead}; no liger (not installed)")


def test_a_size_that_does_not_run_falls_short():
    assert shapes.judge_speed(Measurement(case(), "wrong", "y")) == (False, "wrong: y")
    assert shapes.judge_code(trace(status="failed", reason="ptxas")) == (False, "failed: ptxas")


def test_spills_and_serialised_wgmma_fall_short():
    assert shapes.judge_code(trace()) == (True, "norm_bwd")
    faulty = trace(kernel("up", spilled_bytes=48), kernel("down", serialised=True))
    assert shapes.judge_code(faulty) == (
        False,
        "up spills 48 B; down has its wgmma instructions serialised",
    )


def test_every_untuned_size_is_a_case_of_its_own():
    names = [str(own) for own in shapes.cases()]
    assert len(set(names)) == len(names)
    assert "bench_norm.RMSNorm(300, 2880, 'bfloat16')" in names
