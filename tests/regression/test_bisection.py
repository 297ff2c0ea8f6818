"""The search, over commits whose true times are known."""

import pytest

from kernelzoo_bench.regression.check.bisection import bisect
from kernelzoo_bench.schema.comparisons import Examination

from ..made_up import Simulated, case, report


def search(*states):
    """Each state is a time or a status. The first is the good commit's."""
    probes = []

    def check(base, head, cases):
        probes.append(head)
        old, new = states[int(base)], states[int(head)]
        if isinstance(new, str):
            return report(Simulated(head=Examination(new, "why")))
        return report(Simulated(ratio=new / old, luck=0.002, seed=len(probes)))

    found = bisect(check, "0", [str(n) for n in range(1, len(states))], [case(0)], print)
    return [int(commit) for commit in found.suspects], found.confirmed, len(probes)


@pytest.mark.parametrize("first", [1, 2, 9, 16])
def test_it_finds_the_first_bad_commit_in_few_checks(first):
    suspects, confirmed, checks = search(*[1] * first, *[1.05] * (17 - first))
    assert (suspects, confirmed) == ([first], True)
    assert checks <= 7


def test_noise_and_gains_have_no_culprit():
    assert search(*[1] * 9) == ([], False, 1)
    assert search(1, 1.5, 0.8) == ([], False, 1)


def test_a_small_earlier_loss_is_not_blamed_for_a_large_one():
    assert search(1, 1.03, 1.03, 1.03, 1.5, 1.5)[0] == [4]


def test_a_regression_that_crept_in_is_not_confirmed():
    assert search(*[1 + 0.01 * n for n in range(11)])[1] is False


def test_commits_that_do_not_run_are_stepped_round():
    assert search(1, 1, "failed", 1, 1.2, 1.2)[0] == [4]
    assert search(1, 1, "failed", "failed", 1.2, 1.2)[0] == [2, 3, 4]


def test_a_wrong_result_is_followed_too():
    assert search(1, 1, 1.5, "wrong", "wrong")[:2] == ([3], True)
