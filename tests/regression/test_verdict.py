"""The rule itself, on evidence that is written out."""

import math

import pytest

from kernelzoo_bench.regression.verdict import Evidence, by_status, decide, log_change


@pytest.mark.parametrize(
    ("evidence", "answer"),
    [
        (Evidence(0.03, margin=0.02), "slower"),
        (Evidence(-0.03, margin=0.02), "faster"),
        (Evidence(0.03, margin=0.04), "undecided"),
        (Evidence(0.01, doubt=0.01), "unchanged"),
        (Evidence(0.01, doubt=0.03), "undecided"),
        (Evidence(math.inf), "slower"),
        # The control excuses what it explains, and no more.
        (Evidence(0.2, margin=0.04, control=0.19), "environment"),
        (Evidence(0.2, margin=0.04, control=0.11), "slower"),
        (Evidence(0.2, margin=0.04, control=-0.2), "slower"),
        (Evidence(0.05, margin=0.044, control=0.01), "slower"),
        (Evidence(0.07, margin=0.04, control=0.04), "environment"),
        (Evidence(0.07, margin=0.04, control=0.04, code="recompiled"), "undecided"),
        (Evidence(0.5, code="identical"), "environment"),
        (Evidence(0.01, doubt=1, code="identical"), "unchanged"),
    ],
)
def test_the_answer(evidence, answer):
    assert decide(evidence, 0.02) == answer


def test_a_change_is_a_logarithm_that_copes_with_zero_and_negative_values():
    assert log_change(2, 3) == pytest.approx(math.log(1.5)) == -log_change(3, 2)
    assert (log_change(0, 0), log_change(0, 1), log_change(1, 0)) == (0, math.inf, -math.inf)
    assert log_change(-3, -2) > 0


@pytest.mark.parametrize("base", ["ok", "skipped", "wrong", "failed"])
def test_a_head_that_breaks_fails_whatever_base_does(base):
    assert (by_status(base, "failed"), by_status(base, "wrong")) == ("failing", "wrong")
