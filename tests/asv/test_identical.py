"""A commit whose package has been measured takes over those results, and says so."""

import math
from dataclasses import replace

import pytest

from kernelzoo_bench.asv.measuring.identical import copy_identical
from kernelzoo_bench.measure import host, peer_choice
from kernelzoo_bench.schema.records import NOT_REQUESTED, REQUEST_VARIABLE, CardState, Measurement
from kernelzoo_bench.store.journal import Journal
from kernelzoo_bench.store.packages import benchmarks_digest

from ..made_up import CONDITIONS, measured
from ..site.sites import Site
from .test_measuring import COUNTING

FINE = measured(ours=1, eager=9)
NAME = str(FINE.case)


def test_nothing_runs_until_it_is_asked_for_again(kernels, tmp_path):
    def calls(*arguments):
        (log := tmp_path / "calls").write_text("")
        return kernels.asv(*arguments, CALLS=str(log)), len(log.read_text().split())

    first = kernels.commit(COUNTING)
    assert calls("run")[1] > 0
    kernels.git("switch", "-c", "docs")
    kernels.write("README.md", "Only words.")
    second = kernels.commit(None)
    output, count = calls("run")
    assert count == 0
    assert f"The same package as {first[:8]}: copied its results for 4 cases" in output
    assert "asv compare main HEAD" in output
    for benchmark in ("Double.track_latency", "Triple.track_peak_memory", "Double.time_call"):
        values = kernels.stored(second, benchmark)
        assert values == kernels.stored(first, benchmark) and not any(map(math.isnan, values))

    whose = f"{second[:8]} has the same package as {first[:8]}, and shows its figures for"
    compared = kernels.asv("compare", "main", "HEAD")
    assert "Passed: 4 unchanged" in compared and f"{whose} 4 cases." in compared
    site = Site(kernels.root)
    assert f"{whose} 4 cases." in site.text()
    assert f"{whose} 3 cases." in site.text("ops/bench.Double.html")

    assert calls("run", "HEAD^!")[1] > 0
    assert "same package as" not in kernels.asv("compare", "main", "HEAD")


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """Store a measurement at one commit, and return what a second commit takes of it."""
    for name in (peer_choice.VARIABLE, REQUEST_VARIABLE):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "bench.py").write_text("")
    usual = replace(
        CONDITIONS,
        versions=host.library_versions(),
        package_digest="same",
        benchmarks_digest=benchmarks_digest(tmp_path),
    )

    def copy(measurement=FINE, environment="env", waited=(), **conditions):
        first = Journal(tmp_path / f"aaaaaaaa-{environment}.runs.jsonl")
        first.add_run(replace(usual, **conditions))
        first.add_case(measurement)
        second = Journal(tmp_path / "bbbbbbbb-env.runs.jsonl")
        second.path.unlink(missing_ok=True)
        found = list(copy_identical(second, "same", tmp_path, {NAME: FINE.case}, waited))
        assert [own for _, own in found] == list(second.read().cases.values())
        return second.read().copied_from(NAME)

    return copy


def test_a_copy_of_a_copy_names_the_commit_that_ran(copy):
    assert copy() == "aaaaaaaa"
    assert copy(copied_from="00000000") == "00000000"


@pytest.mark.parametrize(
    "changes",
    [
        {"package_digest": "the same but for a line"},
        {"benchmarks_digest": "edited"},
        {"benchmarks_digest": None},
        {"environment": "another-env"},
        {"waited": [NAME]},
        {"measurement": replace(FINE, case=replace(FINE.case, version="0"))},
        {"measurement": replace(FINE, card=CardState(other_processes=1))},
        {"measurement": replace(FINE, timings={})},
        {"measurement": Measurement(FINE.case, "failed", "out of memory")},
        {"measurement": Measurement(FINE.case, "wrong", "output 0 is all NaN")},
        {"measurement": Measurement(FINE.case, "skipped", "needs at least 60 GiB")},
    ],
)
def test_what_could_differ_is_measured(copy, changes):
    assert copy(**changes) is None


def test_a_library_that_came_since_is_a_reason_to_measure(copy, monkeypatch):
    newer = host.library_versions() | {"vllm": "99"}
    monkeypatch.setattr(host, "library_versions", lambda: newer)
    assert copy() is None


def test_what_is_now_asked_for_is_measured(copy, monkeypatch):
    large = Measurement(FINE.case, "skipped", NOT_REQUESTED)
    untuned = replace(FINE, absent_peers=peer_choice.left_out(["quack"], tuning=["quack"]))
    assert copy(large) == copy(untuned) == "aaaaaaaa"
    monkeypatch.setenv(REQUEST_VARIABLE, "1")
    monkeypatch.setenv(peer_choice.VARIABLE, "all")
    assert copy(large) is copy(untuned) is None
