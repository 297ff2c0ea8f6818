"""The page of figures, and the aims on it."""

import subprocess
from dataclasses import replace

import pytest

from kernelzoo_bench.schema.records import CaseId, Measurement, Timing
from validation import performance
from validation.targets import TARGETS


def cases(*rows, **seconds):
    timings = {name: Timing([own] * 3, [own] * 3, 8, 0) for name, own in seconds.items()}
    made = [
        Measurement(CaseId("bench_fp8.FP8Gated", {"M": m}, "1"), "ok", timings=timings)
        for m in rows
    ]
    return {str(measurement.case): measurement for measurement in made}


@pytest.fixture
def target():
    return next(target for target in TARGETS if target.cases == r"FP8Gated\(")


def test_the_worst_case_counts_against_the_fastest_of_all_others(target):
    assert target.value(cases(1, 2, 3, 4, ours=1, peer=3, eager=9)) == 3
    mixed = cases(1, 2, 3, ours=1, peer=3, eager=9) | cases(4, ours=1, peer=3, eager=1.5)
    assert (target.value(mixed), target.is_met(1.5)) == (1.5, False)


def test_an_aim_is_not_met_by_what_did_not_run(target):
    assert target.value(cases(1, 2, 3, ours=1, peer=3, eager=9)) is None
    assert target.value(cases(1, 2, 3, 4, ours=1, eager=9)) is None
    every = cases(1, 2, 3, 4, ours=1, peer=3, eager=9)
    name, last = every.popitem()
    assert target.value(every | {name: replace(last, status="wrong")}) is None


@pytest.mark.parametrize(("peer", "expected"), [("liger", None), ("compile_liger", 2)])
def test_a_steps_aim_needs_the_compiled_peer(peer, expected):
    target = next(target for target in TARGETS if target.cases.startswith("FullLlamaStep"))
    params = {"model": "m", "sequence": 512, "kernels": "all"}
    (measured,) = cases(1, ours=1, eager=9, **{peer: 2}).values()
    case = CaseId("bench_llama.FullLlamaStep", params, "1")
    assert target.value({str(case): replace(measured, case=case)}) == expected


@pytest.mark.parametrize(
    ("suite", "tokens", "peer"),
    [
        ("Qwen3MoE", 64, "vllm"),
        ("MixtralMoE", 4096, "sonic"),
        ("Qwen3MoETraining", 4096, "sonic"),
        ("GEGLUMLP", 8192, "quack"),
    ],
)
def test_the_experts_and_the_mlps_aims_need_their_fastest_peer(suite, tokens, peer):
    case = CaseId(f"bench_moe.{suite}", {"M": tokens, "routing": "uniform"}, "1")
    for name, expected in (("compile", None), (peer, 2)):
        (measured,) = cases(1, ours=1, eager=9, **{name: 2}).values()
        every = {str(case): replace(measured, case=case)}
        target = next(target for target in TARGETS if target.measured(every))
        assert target.value(every) == expected


def test_the_page_is_what_the_committed_results_give():
    status = ["git", "status", "--porcelain", "results"]
    if subprocess.run(status, cwd=performance.ROOT, capture_output=True).stdout:
        pytest.skip("results/ has runs that are not committed")
    wanted = performance.render(performance.cards(performance.ROOT / "results"))
    assert performance.PAGE.read_text() == wanted, "run `python -m validation figures`"
