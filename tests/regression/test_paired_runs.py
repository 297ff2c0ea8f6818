"""The check's statistics, on simulated processes."""

from collections import Counter
from dataclasses import replace

import pytest

from kernelzoo_bench.schema.comparisons import HEAD, Examination, Failure
from kernelzoo_bench.schema.pairs import Pair

from ..made_up import GPU, Simulated, case, examined, judgement, kernel, report, trace

CPU = replace(GPU, device="CPU: some model")
LUCKS = {
    "normal": lambda case, draw: draw.gauss(0, 0.01),
    "two kinds of process": lambda case, draw: 0.04 * (draw.random() < 0.5),
    "rare bad processes": lambda case, draw: draw.gauss(0, 0.002) + 0.3 * (draw.random() < 0.05),
}


def outcomes(report):
    return Counter(comparison.outcome for comparison in report.comparisons)


@pytest.mark.parametrize("luck", LUCKS)
def test_unchanged_code_raises_no_alarm_in_hundreds_of_cases(luck):
    result = report(Simulated(luck=LUCKS[luck]), 500)
    assert outcomes(result).keys() <= {"unchanged", "undecided"}
    assert (result.exit_code, result.findings) == (0, [])


@pytest.mark.parametrize(("ratio", "outcome", "code"), [(1.03, "slower", 1), (0.97, "faster", 0)])
def test_three_percent_is_seen_and_its_intervals_hold(ratio, outcome, code):
    result = report(Simulated(ratio=ratio, luck=0.007), 200)
    assert outcomes(result)[outcome] >= 0.95 * 200
    assert result.exit_code == code
    for comparison in result.comparisons:
        low, high = comparison.judgements[0].interval
        assert low < ratio < high


def test_the_smallest_visible_change_is_indeed_seen():
    quiet = report(Simulated(luck=0.03), 100)
    sizes = sorted(comparison.judgements[0].detectable for comparison in quiet.comparisons)
    assert sizes[50] > 0.04
    assert outcomes(report(Simulated(ratio=1 + sizes[50], luck=0.03), 100))["slower"] >= 90


def test_a_call_that_is_slower_only_behind_an_ordinary_kernel_fails():
    class SlowerAlone(Simulated):
        def time(self, *request):
            def lone(readings, seconds):
                return [replace(reading, lone_seconds=seconds) for reading in readings]

            return {
                name: [Pair(lone(pair.base, 2e-6), lone(pair.head, 2.2e-6)) for pair in pairs]
                for name, pairs in super().time(*request).items()
            }

    result = report(SlowerAlone(luck=0.001), 3)
    assert (result.exit_code, result.findings[0].metrics) == (1, ["lone_time"])


def test_only_open_cases_get_more_processes():
    measurer = Simulated(luck=lambda case, draw: draw.gauss(0, 0.012 * (case.params["rows"] == 3)))
    result = report(measurer, 20)
    assert [len(wave) for wave in measurer.requests[:2]] == [20, 1]
    assert [c.case for c in result.comparisons if c.judgements[0].pairs > 6] == [case(3)]


def test_a_hopeless_case_is_given_up_as_undecided():
    result = report(Simulated(luck=0.3), 20)
    assert outcomes(result) == {"undecided": 20}
    assert min(c.judgements[0].pairs for c in result.comparisons) == 12
    assert result.exit_code == 0


def test_more_cases_widen_each_interval():
    few, many = (judgement(report(Simulated(luck=0.0005), n), "device_time") for n in (1, 300))
    assert many.interval[0] < few.interval[0] < few.interval[1] < many.interval[1]


def test_a_noisy_cpu_stays_quiet_and_sees_doubled_time():
    assert report(Simulated(luck=0.15, conditions=CPU), 50).exit_code == 0
    doubled = report(Simulated(ratio=2, luck=0.15, conditions=CPU), 50)
    assert outcomes(doubled) == {"slower": 50}
    assert doubled.findings[0].metrics == ["cpu_time"]


@pytest.mark.parametrize(
    ("metric", "change"),
    [
        ("device_time", {"ratio": 1.1}),
        ("host_cost", {"host": 1.5}),
        ("peak_memory", {"head": examined(peak_bytes=4200)}),
        ("error", {"head": examined(error=2e-3)}),
    ],
)
def test_metrics_are_judged_apart_and_by_the_config(metric, change):
    result = report(Simulated(luck=0.001, **change))
    verdicts = {j.metric: j.verdict for j in result.comparisons[0].judgements}
    assert verdicts.pop(metric) == "slower"
    assert list(verdicts.values()) == ["unchanged"] * 3
    assert report(Simulated(luck=0.001, **change), thresholds={metric: "150%"}).exit_code == 0


def test_the_baseline_is_timed_only_to_explain_the_same_binary():
    measurer = Simulated(ratio=1.1, baseline=1.1)
    (finding,) = report(measurer).findings
    assert [wave[0][1] for wave in measurer.requests] == [False, True]
    assert finding.causes == ["same binary, and the baseline slowed too: suspect the machine"]
    assert "the baseline held still" in report(Simulated(ratio=1.1)).findings[0].causes[0]
    report(measurer := Simulated(ratio=1.1, head=examined(kernel(registers=128))))
    assert not any(wave[0][1] for wave in measurer.requests)


@pytest.mark.parametrize(
    ("base", "head", "outcome", "code"),
    [
        ("ok", "wrong", "wrong", 1),
        ("wrong", "wrong", "wrong", 1),
        ("skipped", "wrong", "wrong", 1),
        ("ok", "failed", "failing", 1),
        ("skipped", "failed", "failing", 1),
        ("ok", "skipped", "failing", 1),
        ("wrong", "ok", "fixed", 0),
        ("failed", "ok", "fixed", 2),
        ("failed", "failed", "failing", 1),
        ("skipped", "ok", "not compared", 2),
    ],
)
def test_a_side_that_does_not_run(base, head, outcome, code):
    measurer = Simulated(base=Examination(base, "why"), head=Examination(head, "why"))
    accept = [{"cases": ".", "figure": "error", "reason": "Nothing excuses a wrong result."}]
    result = report(measurer, accept=accept)
    assert (result.comparisons[0].outcome, result.exit_code) == (outcome, code)
    assert not measurer.requests


def test_a_crash_while_timing_fails_the_check():
    measurer = Simulated()
    measurer.time = lambda cases, *effort: {str(c): Failure(HEAD, "a fault") for c, _ in cases}
    result = report(measurer, 3)
    assert result.exit_code == 1
    assert [finding.causes for finding in result.findings] == [["a fault"]]


def test_an_acceptance_covers_its_cases_metric_and_size():
    entry = {"cases": r"Norm\(0", "figure": "device_time", "up_to": "20%", "reason": "For accuracy"}
    accepted = report(Simulated(ratio=1.1), accept=[entry])
    assert (accepted.exit_code, accepted.comparisons[0].outcome) == (0, "slower")
    assert [(f.outcome, f.note) for f in accepted.findings] == [("accepted", "For accuracy")]
    assert report(Simulated(ratio=1.3), accept=[entry]).exit_code == 1
    assert report(Simulated(ratio=1.1), 2, accept=[entry]).exit_code == 1
    assert report(Simulated(ratio=1.1, host=2), accept=[entry]).exit_code == 1


def test_without_a_gpu_a_case_too_large_to_time_is_judged_by_its_code():
    def too_large(compiled):
        return Examination("skipped", "too large for a CPU run", compiled=compiled)

    def code(head):
        sides = {"base": too_large(trace()), "head": too_large(head)}
        return report(Simulated(conditions=CPU, **sides)).exit_code

    assert code(trace(kernel(spilled_bytes=48))) == 1
    assert code(trace(kernel(registers=128))) == 0
    assert code(trace(status="failed", reason="CompilationError")) == 1
    assert code(trace(status="skipped", reason="it needs a real GPU")) == 2
