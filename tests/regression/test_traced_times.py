"""What the traces add to a verdict: they time the kernels again, and say if they are the same."""

from dataclasses import replace

import pytest

from kernelzoo_bench.schema.traces import Binary, Kernel
from kernelzoo_bench.store.journal import Journal

from ..site.sites import made_up
from .stored import comparer, history, outcomes

BINARY = Binary("0123456789abcdef", {"num_warps": "4"}, 96, 0, 1024, 400)


def runs(root, factors, cards, traced=None, codes=None, wall_clock=False):
    """Each run has a factor on its latency and one on its trace, and a letter for card and code."""
    project = made_up(root, len(factors), {"bench_norm.Norm": {"rows": [64]}})
    project.noise = 0
    for number, card in enumerate(cards):
        project.measure([number], lambda n, case: factors[n], card=card)
        (path,) = root.glob(f"results/*/{project.commits[number][:8]}*.runs.jsonl")
        journal = Journal(path)
        contents = journal.read()
        (case,), (trace,) = contents.cases.values(), contents.traces.values()
        binary = replace(BINARY, digest=codes[number] if codes else "a")
        kernel = Kernel("norm", 1, 1.7e-6 * (traced[number] if traced else 1), [8], binary)
        journal.add_case(replace(case, wall_clock=wall_clock))
        journal.add_trace(replace(trace, kernels=[kernel]))
    return project


@pytest.mark.parametrize(
    ("factor", "traced", "codes", "outcome"),
    [
        (1.03, 1.03, "aa", "slower"),
        (1.03, 1.00, "aa", "undecided"),
        (0.97, 1.00, "aa", "undecided"),
        (1.03, 1.00, "ab", "slower"),
        (1.06, 1.00, "aa", "slower"),
    ],
)
def test_a_small_change_of_the_same_kernels_must_show_in_the_traces(
    tmp_path, factor, traced, codes, outcome
):
    project = runs(tmp_path, [1, factor], "xx", [1, traced], codes)
    assert outcomes(comparer(project)(0, 1)) == {outcome}


@pytest.mark.parametrize(
    ("factor", "traced", "cards", "outcome"),
    [
        (1.15, 1.00, "xy", "undecided"),
        (1.15, 1.00, "xx", "slower"),
        (1.15, 1.15, "xy", "slower"),
        (2.00, 1.00, "xy", "slower"),
    ],
)
def test_wall_time_outside_the_kernels_may_be_another_hosts(
    tmp_path, factor, traced, cards, outcome
):
    project = runs(tmp_path, [1, factor], cards, [1, traced], wall_clock=True)
    assert outcomes(comparer(project)(0, 1), "wall_time") == {outcome}


@pytest.mark.parametrize(("cards", "exit_code"), [("vwvwxx", 0), ("vwvwxy", 1)])
def test_such_a_step_stands_once_two_hosts_have_shown_it(tmp_path, cards, exit_code):
    runs(tmp_path, [1, 1, 1, 1, 1.15, 1.15], cards, wall_clock=True)
    assert history(tmp_path)[0] == exit_code


@pytest.mark.parametrize(("codes", "outcome"), [("aaabc", "recovered"), ("aaabb", "slower")])
def test_one_run_of_new_kernels_ends_a_regression_in_a_noisy_series(tmp_path, codes, outcome):
    factors = [1, 1.034, 1, 1.05, 1.01]
    runs(tmp_path, factors, "vwxyz", factors, codes)
    assert history(tmp_path)[1][0]["outcome"] == outcome
