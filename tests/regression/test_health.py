"""What the front page, the feed and the badges say of a history."""

import json
import re
import subprocess
from xml.etree import ElementTree

import pytest

from kernelzoo_bench.schema.comparisons import Cause
from kernelzoo_bench.schema.records import NOT_REQUESTED, CaseId, Measurement
from kernelzoo_bench.schema.triage import TriageRecord, TriageResult
from kernelzoo_bench.store.journal import Journal
from kernelzoo_bench.store.watch_log import WatchLog

from ..site.sites import NORM, Site, made_up, slower_from

CASES = ["bench_norm.Norm(1)", "bench_norm.Norm(64)"]
WHY = "norm_bwd: registers 96 → 168, spills 0 → 48 B"


def rule(project, verdict, good, bad, *culprits):
    rulings = [
        TriageResult(c, "device_time", verdict, 1.14, [Cause("code", "k", "k grew")]) for c in CASES
    ]
    commits = project.commits
    record = TriageRecord(
        "env", commits[good], commits[bad], rulings, [commits[n] for n in culprits]
    )
    WatchLog.of(project.root / "results", "Made-up-GPU").add_triage(record)


def git(project, *arguments):
    identity = ["-c", "user.name=T", "-c", "user.email=t@example.invalid"]
    command = ["git", "-C", project.root, *identity, *arguments]
    return subprocess.check_output(command, text=True).strip()


@pytest.mark.parametrize(
    ("measured", "slowdown", "verdict", "entries"),
    [
        (0, slower_from(99), "No results yet", 0),
        (12, slower_from(99), "Healthy", 0),
        (8, slower_from(99), "Out of date", 0),
        (12, slower_from(8), "Regressed", 1),
        (12, slower_from(11), "Suspected regression", 0),
        (12, slower_from(4, until=8), "Healthy", 1),
        (12, slower_from(8, factor=0.8), "Healthy", 0),
        (12, slower_from(10, factor=None), "Failing", 1),
        (12, slower_from(0, factor=None), "Failing", 1),
        (12, slower_from(4, factor=None, until=6), "Healthy", 0),
    ],
)
def test_the_verdict_the_feed_and_the_badge_agree(tmp_path, measured, slowdown, verdict, entries):
    made_up(tmp_path, 12).measure(range(measured), slowdown)
    site = Site(tmp_path)
    assert (site.verdict, len(site.feed())) == (verdict, entries)
    badge = ElementTree.parse(site.path / "badges/health.svg").find("{*}title").text
    assert badge == f"benchmarks: {verdict.lower().replace('no results', 'not measured')}"


def test_one_commit_is_not_called_healthy(tmp_path):
    made_up(tmp_path, 1).measure([0])
    assert Site(tmp_path).verdict == "Too few runs to judge"


def test_a_regression_says_what_where_and_why(tmp_path):
    project = made_up(tmp_path, 12).measure(range(12), slower_from(8))
    site = Site(tmp_path)
    for text in (site.text(), site.feed()[0]):
        assert "2 cases of bench_norm.Norm: device time +1" in text
        assert f"{project.commits[8][:8]} Change 8" in text
        assert WHY in text
    assert {row[0] for row in site.json("regressions.json")["regressions"]} == {
        f"bench_norm.Norm.track_latency({rows})" for rows in (1, 64)
    }


def test_a_feed_entry_keeps_its_id_as_the_history_grows(tmp_path):
    project = made_up(tmp_path, 20).measure(range(12), slower_from(8, until=15))
    before = Site(tmp_path).feed("id")
    project.measure(range(12, 20), slower_from(8, until=15))
    assert Site(tmp_path).feed("id") == before != []


def test_each_family_stands_against_its_peer_and_the_ceiling(tmp_path):
    project = made_up(tmp_path, 2, {"bench_moe.Moe": {"M": [100]}})
    project.noise = 0
    project.measure([0]).suites = NORM
    text = Site(project.measure([1]).root).text()
    assert f"Moe one run 1.50× rival 8.18× 45% best 45% {project.commits[0][:8]} older" in text
    assert f"% {project.commits[1][:8]} Geometric" in text
    assert "Not judged yet, for want of runs: moe, norm." in text


def test_a_case_that_was_not_requested_keeps_its_last_results(tmp_path):
    project = made_up(tmp_path, 2, {"bench_moe.Moe": {"M": [100]}}).measure([0, 1])
    (journal,) = tmp_path.glob(f"results/*/{project.commits[1][:8]}*.jsonl")
    case = CaseId("bench_moe.Moe", {"M": 100}, "1.1")
    Journal(journal).add_case(Measurement(case, "skipped", NOT_REQUESTED))
    assert f"from {project.commits[0][:8]}" in Site(tmp_path).text("ops/bench_moe.Moe.html")


def test_machines_are_never_one_line(tmp_path):
    project = made_up(tmp_path, 12).measure(range(6), machine="Fast")
    site = Site(project.measure(range(6, 12), slower_from(0, 2), machine="Slow").root)
    assert (site.verdict, site.feed()) == ("Healthy", [])
    assert sorted(line["machine"] for line in site.json("index.json")["graph_param_list"]) == [
        "Fast",
        "Slow",
    ]


def test_a_classic_thumbnail_is_of_one_machine(tmp_path):
    made_up(tmp_path, 12).measure(range(6), machine="Fast").measure(range(6, 12), machine="Slow")
    thumbnail = Site(tmp_path).json("graphs/summary/bench_norm.Norm.track_latency.json")
    assert [revision for revision, _ in thumbnail] == [6, 7, 8, 9, 10, 11]


def test_the_classic_thumbnail_does_not_move_with_the_cases_that_ran(tmp_path):
    project = made_up(tmp_path, 8, {"bench_norm.Norm": {"rows": [1, 4096]}})
    project.noise = 0
    project.measure(range(8), lambda n, case: None if (n < 4) == (case.params["rows"] == 1) else 1)
    thumbnail = Site(tmp_path).json("graphs/summary/bench_norm.Norm.track_latency.json")
    assert len(thumbnail) == 8 and len({round(value, 12) for _, value in thumbnail}) == 1


def test_the_feed_has_absolute_links_and_is_updated_by_a_recovery(tmp_path):
    project = made_up(tmp_path, 14, site_url="https://example.invalid/kernels")
    site = Site(project.measure(range(10), slower_from(6)).root)
    (first,) = site.feed("updated")
    links = ElementTree.parse(site.path / "regressions.xml").findall(".//{*}link")
    assert all(own.get("href").startswith("https://example.invalid/kernels/") for own in links)
    assert [own.get("rel") for own in links].count("self") == 1
    assert "(https://example.invalid/kernels/badges/health.svg)" in site.text("badges.html")
    site = Site(project.measure(range(10, 14)).root)
    assert site.feed("published") == [first] < site.feed("updated")
    assert site.feed("title")[0].startswith("Recovered")


def test_an_unmerged_branch_speaks_for_neither_the_badge_nor_the_feed(tmp_path):
    project = made_up(tmp_path, 6)
    git(project, "checkout", "-f", "-b", "feature")
    for _ in range(3):
        git(project, "commit", "--allow-empty", "-m", "Unmerged")
    project.commits = git(project, "rev-list", "--reverse", "HEAD").split()
    site = Site(project.measure(range(9), slower_from(6)).root)
    assert (site.verdict, site.feed()) == ("Healthy", [])
    assert "Made-up-GPU · feature Regressed" in site.text()
    assert not any("regressed" in badge.read_text() for badge in site.path.rglob("*.svg"))


def test_regressions_are_listed_worst_first_with_dates_and_then_the_gains(tmp_path):
    suites = {f"bench_{name}.Op": {"rows": [n]} for n, name in enumerate("abc")}
    changes = {0: (3, 1.5), 1: (6, 1.1), 2: (9, 0.5)}

    def slowdown(number, case):
        first, factor = changes[case.params["rows"]]
        return factor if number >= first else 1

    text = Site(made_up(tmp_path, 12, suites).measure(range(12), slowdown).root).text()
    order = r"worst first.*bench_a\S+ device time \S+ 2023-11-1.*bench_b.*recent gains bench_c"
    assert re.search(order, text)


def test_a_new_card_is_not_the_commits_fault(tmp_path):
    made_up(tmp_path, 12).measure(range(8)).measure(range(8, 12), card="second", speed=1.14)
    site = Site(tmp_path)
    assert (site.verdict, site.feed()) == ("Healthy", [])
    assert "a new card: first → second" in site.text("changes.html")


def test_a_benchmark_that_has_changed_leaves_no_regression_standing(tmp_path):
    made_up(tmp_path, 12).measure(range(12), slower_from(8))
    listed = tmp_path / "results/benchmarks.json"
    listed.write_text(listed.read_text().replace('"1.1"', '"1.2"'))
    assert Site(tmp_path).feed() == []


def test_a_confirmed_regression_needs_no_step_and_ends_with_its_fix(tmp_path):
    project = made_up(tmp_path, 7).measure([0, 5], slower_from(3))
    rule(project, "confirmed", 0, 5, 3)
    site = Site(tmp_path)
    assert site.verdict == "Regressed"
    assert f"{project.commits[3][:8]} Change 3 k grew Confirmed by measuring again" in site.text()
    project.measure([6])
    assert Site(tmp_path).verdict == "Healthy"


def test_a_confirmed_regression_is_said_once_and_hides_no_other(tmp_path):
    project = made_up(tmp_path, 18)
    project.measure(range(18), lambda n, case: 1.14 ** ((n >= 6) + (n >= 12)))
    rule(project, "confirmed", 0, 17, 12)
    first, second = Site(tmp_path).feed()
    assert (first.count("device time"), "Change 12" in first, "k grew" in first) == (1, True, True)
    assert "Change 6" in second


def test_a_dismissed_step_is_listed_and_raises_no_alarm(tmp_path):
    project = made_up(tmp_path, 12).measure(range(12), slower_from(8))
    rule(project, "dismissed", 7, 8)
    site = Site(tmp_path)
    assert (site.verdict, site.feed()) == ("Healthy", [])
    assert "found no such change" in site.text("changes.html")


@pytest.mark.parametrize(
    ("config", "verdict"),
    [
        ({"regressions_thresholds": {"bench_norm": 0.2}}, "Healthy"),
        ({"regressions_thresholds": {"bench_norm": 0.1}}, "Regressed"),
        ({"regressions_first_commits": {"bench_norm": "main~3"}}, "Healthy"),
        ({"regressions_first_commits": {"bench_norm": "main~4"}}, "Regressed"),
        ({"regressions_first_commits": {".*@main": None}}, "Healthy"),
        ({"check": {"thresholds": {"device_time": "20%"}}}, "Healthy"),
    ],
)
def test_the_config_can_wave_a_regression_through(tmp_path, config, verdict):
    made_up(tmp_path, 12, **config).measure(range(12), slower_from(8))
    assert Site(tmp_path).verdict == verdict


def test_an_acceptance_covers_the_commit_that_brings_it_and_no_later_one(tmp_path):
    project = made_up(tmp_path, 6)
    git(project, "reset", "--hard")
    config = tmp_path / "asv.conf.json"
    accept = [{"cases": "Norm", "figure": "device_time", "reason": "more exact"}]
    config.write_text(json.dumps(json.loads(config.read_text()) | {"check": {"accept": accept}}))
    git(project, "add", "asv.conf.json")
    for number in range(6, 16):
        git(project, "commit", "--allow-empty", "-m", f"Change {number}")
    project.commits = git(project, "rev-list", "--reverse", "main").split()
    site = Site(project.measure(range(11), slower_from(6)).root)
    assert (site.verdict, site.feed()) == ("Healthy", [])
    assert "and the same package" in site.text()
    assert "more exact" in site.text("changes.html")
    assert Site(project.measure(range(11, 16), slower_from(0, 1.4)).root).verdict == "Regressed"


def test_a_regression_can_be_accepted_after_it_was_measured(tmp_path):
    project = made_up(tmp_path, 10).measure(range(10), slower_from(6))
    assert Site(project.root).verdict == "Regressed"
    config = tmp_path / "asv.conf.json"
    accept = [{"cases": "Norm", "figure": "device_time", "up_to": "20%", "reason": "more exact"}]
    config.write_text(json.dumps(json.loads(config.read_text()) | {"check": {"accept": accept}}))
    site = Site(project.root)
    assert site.verdict == "Healthy" and "more exact" in site.text("changes.html")


def test_results_of_dropped_commits_are_counted_and_kept(tmp_path):
    project = made_up(tmp_path, 12).measure(range(12), slower_from(8))
    git(project, "reset", "--hard", "main~4")
    site = Site(tmp_path)
    assert site.verdict == "Healthy"
    assert "Left out: 4 results" in site.text()


def test_a_tip_that_could_not_be_measured_is_not_healthy(tmp_path):
    project = made_up(tmp_path, 8).measure(range(7))
    WatchLog.of(tmp_path / "results", "Made-up-GPU").add_failure(project.commits[7], "no import")
    site = Site(tmp_path)
    assert site.verdict == "Failing"
    assert "could not be measured: no import" in site.text()
