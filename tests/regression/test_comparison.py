"""Two stored commits, as `asv compare` judges and reports them."""

import json
import math
import re
import shlex
from dataclasses import replace

import pytest

from kernelzoo_bench.report.comparison import listing, summary
from kernelzoo_bench.schema.records import CaseId, Measurement, PeerTurns
from kernelzoo_bench.store.journal import Journal
from validation import stored

from ..site.sites import Site, made_up, slower_from
from .stored import comparer, history, outcomes, rewrite
from .test_health import WHY, rule


def two_runs(root, factor=1.0, count=2, **second):
    project = made_up(root, count)
    project.noise = 0
    return project.measure([0]).measure([count - 1], slower_from(0, factor), **second)


@pytest.mark.parametrize(
    ("factor", "second", "outcome"),
    [
        (1.01, {}, "unchanged"),
        (1.03, {}, "slower"),
        (0.97, {}, "faster"),
        (1.03, {"card": "second"}, "undecided"),
        (1.05, {"card": "second"}, "slower"),
        (1, {"card": "second", "speed": 1.08}, "environment"),
        (1.2, {"card": "second", "speed": 1.25}, "slower"),
        (0.8, {"card": "second"}, "faster"),
    ],
)
def test_three_percent_counts_on_one_card_and_five_on_two(tmp_path, factor, second, outcome):
    comparison = comparer(two_runs(tmp_path, factor, **second))(0, 1)
    assert (outcomes(comparison), comparison.exit_code) == ({outcome}, outcome == "slower")


@pytest.mark.parametrize(
    ("factor", "base_had_peers", "outcome"),
    [(1.04, True, "undecided"), (1.07, True, "slower"), (1.04, False, "slower")],
)
def test_the_peers_own_effect_is_allowed_for_where_only_one_side_was_timed_among_them(
    tmp_path, factor, base_had_peers, outcome
):
    def edit(number, change):
        (path,) = tmp_path.glob(f"results/*/{project.commits[number][:8]}*.runs.jsonl")
        for own in Journal(path).read().cases.values():
            Journal(path).add_case(change(own, own.timings["ours"]))

    def among_peers(own, ours):
        kept = {"ours": ours, "eager": own.timings["eager"]}
        return replace(own, timings=kept | {"rival": ours} if base_had_peers else kept)

    def apart(own, ours):
        cooler = replace(ours, latency_seconds=[0.97 * s for s in ours.latency_seconds])
        turns = PeerTurns("", {"ours": cooler, "rival": ours}, alone=ours)
        return replace(own, timings={"ours": ours, "eager": own.timings["eager"]}, peer_turns=turns)

    project = two_runs(tmp_path, factor)
    edit(0, among_peers)
    edit(1, apart)
    assert outcomes(comparer(project)(0, 1)) == {outcome}


@pytest.mark.parametrize(
    ("factor", "given", "outcome"), [(1.08, 1.1, "unchanged"), (1.012, 1.01, "slower")]
)
def test_a_factor_rules(tmp_path, factor, given, outcome):
    compare = comparer(two_runs(tmp_path, factor, card="second"))
    assert outcomes(compare(0, 1, factor=given)) == {outcome}


def test_an_undecided_host_cost_does_not_hide_a_gain(tmp_path):
    comparison = comparer(two_runs(tmp_path, 0.9))(0, 1)
    rows = [
        replace(row, outcome="undecided") if row.metric == "host_cost" else row
        for row in comparison.rows
    ]
    assert replace(comparison, rows=rows).tally == {"faster": 2}


def test_the_same_package_is_never_blamed(tmp_path):
    project = two_runs(tmp_path, 1.5)
    for number in (0, 1):
        digest = '"package_digest": "abc"'
        rewrite(
            project,
            number,
            ".runs.jsonl",
            lambda t, d=digest: t.replace('"package_digest": null', d),
        )
    assert outcomes(comparer(project)(0, 1)) == {"environment"}


def test_it_leads_with_the_verdict_and_names_cases_cause_and_commits(tmp_path):
    project = two_runs(tmp_path, 1.06, count=4)
    comparison = comparer(project)(0, 3)
    text = summary(comparison, {project.commits[0]: "main"})
    assert text.startswith("Failed: 2 slower.\n")
    assert re.search(r"slower +\+6.0% +1.80 µs +1.91 µs +device time +bench_norm.Norm\(64\)", text)
    assert text.count(WHY) == 1
    assert "One of 3 commits" in text
    assert all(f'"Change {number}"' in text for number in (1, 2, 3))
    marks = re.findall(r"(?m)^\| (.) .*Norm\.(\w+)\(1\)", listing(comparison, "name", False))
    assert [name for mark, name in marks if mark == "+"] == ["track_latency"]
    assert len(marks) == 8


def test_what_is_undecided_comes_with_the_check_that_selects_it(tmp_path):
    suites = {"bench_norm.Norm": {"rows": [1, 64], "dtype": ["bf16"]}}
    project = made_up(tmp_path, 2, suites)
    project.noise = 0
    project.measure([0]).measure([1], lambda n, case: 1.03 ** (case.params["rows"] > 1), card="b")
    (line,) = re.findall("kernelzoo check.*", summary(comparer(project)(0, 1), {}))
    *words, pattern = shlex.split(line)
    assert words == ["kernelzoo", "check", *(c[:8] for c in project.commits), "-b"]
    names = [f"bench_norm.Norm({rows}, 'bf16')" for rows in (1, 64)]
    assert [bool(re.search(pattern, name)) for name in names] == [False, True]


def test_a_large_suite_in_which_nothing_moved_fits_a_screen(tmp_path):
    suites = {f"bench_{n}.{'Long' * 9}": {"rows": [1, 2, 3], "x": ["y" * 70]} for n in range(20)}
    project = made_up(tmp_path, 2, suites).measure([0])
    project.suites = dict(list(suites.items())[:15])
    project.noise = 0.015
    lines = summary(comparer(project.measure([1], card="second"))(0, 1), {}).splitlines()
    assert lines[0].startswith("Passed") and "undecided" in lines[0]
    assert len(lines) < 40 and max(map(len, lines)) <= 120
    assert f"Measured only at {project.commits[0][:8]}: 15 cases" in "".join(lines)


def skip(project, number, reason):
    def without_values(text):
        data = json.loads(text)
        data["results"] = {k: [[math.nan] * 2, *row[1:3]] for k, row in data["results"].items()}
        return json.dumps(data)

    rewrite(project, number, ".json", without_values)
    (path,) = project.root.glob(f"results/*/{project.commits[number][:8]}*.jsonl")
    for rows in (1, 64):
        case = CaseId("bench_norm.Norm", {"rows": rows}, "1.1")
        Journal(path).add_case(Measurement(case, "skipped", reason))


def test_a_lost_op_fails_everywhere(tmp_path):
    project = made_up(tmp_path, 3).measure(range(3))
    skip(project, 2, "made_up has no norm")
    comparison = comparer(project)(1, 2)
    assert (comparison.exit_code, comparison.tally) == (1, {"failing": 2})
    assert "no longer runs: made_up has no norm" in summary(comparison, {})
    assert (history(tmp_path)[0], Site(tmp_path).verdict) == (1, "Failing")


def test_a_case_that_is_now_skipped_is_reported_and_no_longer_failing(tmp_path):
    project = made_up(tmp_path, 4).measure(range(4), slower_from(2, None))
    assert history(tmp_path)[0] == 1
    skip(project, 3, "it needs more memory")
    code, changes = history(tmp_path)
    assert (code, {change["outcome"] for change in changes}) == (0, {"skipped"})
    assert Site(tmp_path).verdict == "Healthy"
    assert "Now skipped: 2 cases, it needs more memory" in summary(comparer(project)(1, 3), {})


def test_failing_on_both_sides_fails_and_a_fix_alone_compares_nothing(tmp_path):
    compare = comparer(made_up(tmp_path, 3).measure(range(3), slower_from(0, None, until=2)))
    assert (compare(0, 1).exit_code, compare(1, 2).exit_code) == (1, 2)


@pytest.mark.parametrize(
    "config",
    [
        {"regressions_thresholds": {"bench_norm": 0.2}},
        {"regressions_first_commits": {"bench_norm": "main~1"}},
    ],
)
def test_every_command_honours_a_waiver(tmp_path, config):
    project = made_up(tmp_path, 6, **config).measure(range(6), slower_from(3))
    comparison = comparer(project)(0, 5)
    assert (outcomes(comparison), comparison.exit_code) == ({"accepted"}, 0)
    assert (history(tmp_path)[0], Site(tmp_path).verdict) == (0, "Healthy")


def test_what_measuring_again_has_shown_counts(tmp_path):
    project = two_runs(tmp_path / "dismissed", 1.14)
    rule(project, "dismissed", 0, 1)
    assert outcomes(comparer(project)(0, 1)) == {"unchanged"}
    project = two_runs(tmp_path / "confirmed", 1.03, card="second")
    rule(project, "confirmed", 0, 1, 1)
    assert outcomes(comparer(project)(0, 1)) == {"slower"}


def test_a_wall_time_is_excused_by_a_slower_host_and_by_nothing_else(tmp_path):
    for name, speed, outcome in (("host", 1.3, "environment"), ("code", 1, "slower")):
        project = two_runs(tmp_path / name, 1.3 / speed, speed=speed)
        for number in (0, 1):
            rewrite(
                project,
                number,
                ".runs.jsonl",
                lambda t: t.replace('"wall_clock": false', '"wall_clock": true'),
            )
        assert outcomes(comparer(project)(0, 1), "wall_time") == {outcome}


def test_the_real_runs_raise_no_false_alarm_and_show_three_percent():
    pairs = list(stored.repeats("device_time"))
    assert len(pairs) >= 200
    every = [*pairs, *stored.repeats("wall_time"), *stored.repeats("host_cost")]
    assert not stored.verdicts(every).keys() & {"slower", "faster"}
    on_one_card = [pair for pair in pairs if pair.on_one_card]
    assert stored.caught(on_one_card, 0.03) >= 0.9 * len(on_one_card)
