"""The peers run again only where ours has moved, or where they could have."""

from dataclasses import replace
from statistics import median
from types import SimpleNamespace

import pytest

from kernelzoo_bench.asv.measuring.cells import Cell
from kernelzoo_bench.asv.measuring.timing import _absences, measure_cases
from kernelzoo_bench.asv.progress import Progress
from kernelzoo_bench.measure import peer_choice
from kernelzoo_bench.report import tables
from kernelzoo_bench.schema import derive
from kernelzoo_bench.schema.records import PeerTurns
from kernelzoo_bench.store.journal import Journal

from ..made_up import CONDITIONS, measured

RUN = replace(CONDITIONS, card_id="card", benchmarks_digest="cases", libraries_digest="libraries")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Return a commit's stored measurement, and whether the peers ran in each of its tries."""
    monkeypatch.delenv(peer_choice.VARIABLE, raising=False)

    def run(commit, ours=10, lone=5, between_peers=None, **conditions):
        tries = []

        def measure(case, peers=True, **options):
            tries.append(peers)
            own = measured(ours=ours, eager=90, **{"rival": 15} if peers else {})
            timings = {
                n: replace(t, lone_seconds=[lone * 1e-6] * 3) for n, t in own.timings.items()
            }
            if peers and between_peers:
                turns = measured(ours=between_peers, rival=15).timings
                own = replace(own, peer_turns=PeerTurns("", turns, alone=timings["ours"]))
                del timings["rival"]
            return replace(own, timings=timings, absent_peers={"other": "missing"} if peers else {})

        def tune(case, **options):
            tries.append("tuned")

        runner = SimpleNamespace(
            start=lambda: replace(RUN, **conditions), measure=measure, tune=tune
        )
        results = SimpleNamespace(commit_hash=commit, params={"device": RUN.device})
        journal = Journal(tmp_path / f"{commit}-env.runs.jsonl")
        cell = Cell({"timeout": 1}, 0, measured().case)
        measure_cases([cell], (), runner, None, results, journal, {}, Progress())
        return journal.read().cases[str(cell.case)], tries

    assert run("first")[1] == [True]
    return run


def test_a_speedup_is_that_of_the_earlier_turns_and_says_so(run):
    now, tries = run("second", ours=10.1)
    assert (tries, now.peer_turns.commit, now.absent_peers) == (
        [False],
        "first",
        {"other": "missing"},
    )
    assert derive.is_sound(now)
    assert median(derive.latency(now)) == pytest.approx(10.1e-6)
    assert median(derive.speedup_vs_peer(now)) == pytest.approx(1.5)
    assert median(derive.speedup(now)) == pytest.approx(90 / 10.1)
    assert "1.50× rival at first" in tables.progress(now)
    assert any("at first" in note and "rival" in note for note in tables.tables([now])[0].notes)


@pytest.mark.parametrize("moved", [{"ours": 10.3}, {"ours": 9.7}, {"lone": 5.3}])
def test_they_take_turns_again_when_ours_has_moved(run, moved):
    now, tries = run("second", **moved)
    assert (tries, now.peer_turns) == ([False, True], None)
    assert median(derive.speedup_vs_peer(now)) == pytest.approx(15 / moved.get("ours", 10))


def test_ours_alone_is_held_against_ours_alone(run):
    first, _ = run("apart", ours=20, between_peers=19)
    assert (first.peers_from, tables.tables([first])[0].notes[:-1]) == ("", [])
    now, tries = run("second", ours=20.1, between_peers=19)
    assert (tries, now.peers_from) == ([False], "apart")
    assert median(derive.speedup_vs_peer(now)) == pytest.approx(15 / 19)


def test_small_moves_add_up(run):
    assert run("second", ours=10.15)[0].peer_turns.commit == "first"
    assert run("third", ours=10.3)[1] == [False, True]


def test_the_turns_are_passed_on_through_many_commits(run):
    assert {run(f"later{number}")[0].peer_turns.commit for number in range(12)} == {"first"}


@pytest.mark.parametrize(
    "change",
    ["card_id", "driver", "benchmarks_digest", "libraries_digest"],
)
def test_another_card_or_other_code_gets_its_own_turns(run, change):
    assert run("second", **{change: "new"})[1] == [True]


def test_a_peer_that_only_some_cases_lack_is_reported_with_them():
    lacking = {"rival": "odd width", "other": "not installed"}
    cases = [replace(measured(rows, ours=1), absent_peers=lacking) for rows in (3, 5)]
    assert list(_absences([measured(8, ours=1, rival=2), *cases])) == [
        "Peer rival skipped in toy.Op(3) and 1 other case: odd width",
        "Peer other skipped: not installed",
    ]


def test_asking_for_all_peers_tunes_and_runs_them(run, monkeypatch):
    monkeypatch.setenv(peer_choice.VARIABLE, "all")
    assert run("second")[1] == ["tuned", True]
