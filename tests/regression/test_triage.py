"""From a suspect to its triage result, through checks of simulated processes."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from kernelzoo_bench.asv.project import load_project
from kernelzoo_bench.asv.sources import source_of
from kernelzoo_bench.regression.check import checker
from kernelzoo_bench.regression.check.result import CheckResult
from kernelzoo_bench.regression.check.sampling import check
from kernelzoo_bench.regression.history.source import load
from kernelzoo_bench.regression.triage.suspects import open_suspects
from kernelzoo_bench.regression.triage.triage import Triage
from kernelzoo_bench.schema.comparisons import Version
from kernelzoo_bench.store.checkpoint import Checkpoint
from kernelzoo_bench.store.watch_log import WatchLog

from ..made_up import Simulated, examined
from ..site.sites import Site, made_up, slower_from


class Bench:
    """`truth` is what a check finds at each commit, whatever the stored results say."""

    def __init__(self, root, monkeypatch):
        self.history, self.truth = made_up(root, 16), slower_from(99)
        self.checks, self.repeated, self.dies_after = [], [], None
        monkeypatch.setattr(
            "kernelzoo_bench.regression.triage.triage.preload_workers", lambda compiles: None
        )
        monkeypatch.setattr(checker.Checker, "__call__", self._check)

    def _check(self, base, head, cases):
        if len(self.checks) == self.dies_after:
            raise KeyboardInterrupt
        numbers = [self.history.commits.index(commit) for commit in (base, head)]
        self.checks.append(tuple(numbers))
        old, new = (self.truth(number, None) for number in numbers)
        failed = replace(examined(), status="failed", reason="a fault")
        sides = {name: failed for name, own in (("base", old), ("head", new)) if own is None}
        policy = self.track.policy
        done = check(Simulated(ratio=(new or 1) / (old or 1), **sides), cases, policy, print)
        versions = Version(base), Version(head)
        return CheckResult(*versions, done.conditions, policy, done.comparisons, done.pairs, [])

    def settle(self):
        root = self.history.root
        project = load_project(root / "asv.conf.json")
        source = source_of(project)
        measurer = SimpleNamespace(
            wait_for_the_gpu=lambda: None, repeat=lambda *a: self.repeated.append(a)
        )
        triage = Triage(project, measurer, Checkpoint(root / "checkpoint"), print)
        for _ in range(5):
            (self.track,) = load(source).tracks
            if not (groups := open_suspects(self.track, source.waivers)):
                return Site(root)
            for record in triage.investigate(self.track, groups[0]):
                WatchLog.of(root / "results", "Made-up-GPU").add_triage(record)
        raise AssertionError("the same suspects keep coming")

    def blamed(self):
        return [int(entry.split()[2]) for entry in self.settle().feed()]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


@pytest.mark.parametrize("factor", [1.14, None])
def test_the_culprit_is_found_once_however_the_gap_is_filled(bench, factor):
    bench.truth = slower_from(11, factor)
    bench.history.measure([7, 15], bench.truth)
    assert bench.blamed() == [11]
    checks = list(bench.checks)
    for number in range(14, 7, -1):
        bench.history.measure([number], bench.truth)
        assert bench.blamed() == [11]
    assert bench.checks == checks


def test_three_percent_on_the_newest_commit_is_reported(bench):
    bench.truth = slower_from(15, 1.03)
    assert (
        Site(bench.history.measure(range(16), bench.truth).root).verdict == "Suspected regression"
    )
    assert bench.blamed() == [15]


def test_a_steady_history_costs_no_check(bench):
    bench.history.measure(range(16))
    assert (bench.blamed(), bench.checks) == ([], [])


def test_a_step_that_a_check_does_not_find_is_dismissed(bench):
    bench.history.measure(range(16), slower_from(12))
    assert (bench.settle().verdict, bench.checks) == ("Healthy", [(11, 12)])


def test_a_new_card_does_not_hide_a_regression(bench):
    bench.truth = slower_from(12)
    bench.history.measure(range(12)).measure(range(12, 16), bench.truth, card="second")
    assert bench.blamed() == [12]


def test_a_failure_that_does_not_recur_is_measured_again(bench):
    bench.history.measure(range(16), slower_from(15, None))
    bench.settle()
    assert [(commit, len(patterns)) for commit, patterns in bench.repeated] == [
        (bench.history.commits[15], 2)
    ]


def test_a_killed_bisection_repeats_no_check(bench):
    bench.truth, bench.dies_after = slower_from(3), 2
    bench.history.measure([0, 15], bench.truth)
    with pytest.raises(KeyboardInterrupt):
        bench.settle()
    bench.dies_after = None
    assert bench.blamed() == [3]
    assert len(set(bench.checks)) == len(bench.checks) > 2
