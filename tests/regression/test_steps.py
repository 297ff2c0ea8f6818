"""What a history makes of recoveries, merges, odd values and results without journals."""

import json
import math
import tarfile
from collections import Counter

import pytest

from ..made_up import outside_data
from ..site.sites import Site, made_up, slower_from
from .stored import history, history_text, rewrite
from .test_health import git

SUITE = {f"bench_{n}.Op": {"rows": [n]} for n in range(10)}
ONE = {"bench_norm.Norm": {"rows": [1]}}


def levels(*spans):
    values = [level for level, count in spans for _ in range(count)]
    return lambda number, case: values[number]


def plain(root, *spans, suites=ONE):
    count = sum(count for _, count in spans)
    return made_up(root, count, suites).measure(range(count), levels(*spans), journals=False)


def test_a_regression_that_is_partly_undone_stands_at_what_is_left(tmp_path):
    plain(tmp_path, (1, 8), (10, 8), (5, 8))
    code, (slower, faster) = history(tmp_path)
    assert (code, slower["outcome"], faster["outcome"]) == (1, "slower", "faster")
    assert (slower["ratio"], slower["first_ratio"]) == pytest.approx((5, 10), rel=0.02)
    assert "is partly undone" in Site(tmp_path).text()


def test_a_faster_card_does_not_undo_a_regression(tmp_path):
    project = made_up(tmp_path, 12).measure(range(8), slower_from(4))
    project.measure(range(8, 12), slower_from(4), card="second", speed=0.85)
    assert Site(tmp_path).verdict == "Regressed"


def test_a_step_belongs_to_its_range_and_to_those_that_change_the_package(tmp_path):
    project = made_up(tmp_path, 3)
    git(project, "reset", "--hard")
    for subject in ("Docs", "More docs"):
        git(project, "commit", "--allow-empty", "-m", subject)
    project.commits = git(project, "rev-list", "--reverse", "main").split()
    project.measure([0, 1, 4], slower_from(2))
    (change, _) = history(tmp_path)[1]
    assert (change["commits"], change["suspects"]) == (project.commits[2:], project.commits[2:3])
    for text in (history_text(tmp_path)[1], Site(tmp_path).text()):
        assert "One of 3 commits" in text and "only one changes the package" in text
        assert "Change 2" in text


def test_a_merged_branch_is_held_against_its_own_parents(tmp_path):
    project = made_up(tmp_path, 8)
    git(project, "checkout", "-f", "-b", "side", "main~4")
    for subject in ("As slow as its parent", "Slower"):
        git(project, "commit", "--allow-empty", "-m", subject)
        project.commits.append(git(project, "rev-parse", "HEAD"))
    git(project, "checkout", "main")
    git(project, "merge", "--no-ff", "-m", "Merge", "side")
    project.commits.append(git(project, "rev-parse", "HEAD"))
    project.measure(range(11), levels((2, 4), (1, 4), (2, 1), (3, 1), (1, 1)))
    code, changes = history(tmp_path)
    found = {(project.commits.index(c["first_after"]), c["outcome"], c["stands"]) for c in changes}
    assert (code, found) == (0, {(4, "faster", False), (9, "slower", False)})
    site = Site(tmp_path)
    assert (site.verdict, "Left out" in site.text()) == ("Healthy", False)


@pytest.mark.parametrize("at", [4, 9])
def test_a_time_of_zero_is_a_fault_of_that_run(tmp_path, at):
    project = plain(tmp_path, (1, 10))

    def zero(text):
        data = json.loads(text)
        next(iter(data["results"].values()))[0] = [0]
        return json.dumps(data)

    rewrite(project, at, ".json", zero)
    assert history(tmp_path) == (0, [])


def test_parameters_that_print_alike_are_told_apart(tmp_path):
    project = made_up(tmp_path, 12, {"bench.Op": {"rows": [1, 2]}})
    project.measure(
        range(12), lambda n, case: 1 + (n > 6) * (case.params["rows"] == 1), journals=False
    )
    for path in (tmp_path / "results").rglob("*.json"):
        path.write_text(path.read_text().replace('[["1", "2"]]', '[["f", "f"]]'))
    assert [c["subject"] for c in history(tmp_path)[1]] == ["bench.Op.time_call(f (0))"]
    assert Site(tmp_path).verdict == "Regressed"


@pytest.mark.parametrize("damage", [None, "{"])
def test_directions_outlive_the_list_of_benchmarks(tmp_path, damage):
    made_up(tmp_path, 12).measure(range(12), slower_from(6, 0.5))
    listed = tmp_path / "results/benchmarks.json"
    listed.write_text(damage) if damage else listed.unlink()
    for path in (tmp_path / "results").glob("*/*-env.json"):
        path.write_text(path.read_text().replace("track_ceiling_share", "track_mine"))
    code, changes = history(tmp_path, "--all")
    unknown = {c["outcome"] for c in changes if "track_mine" in c["subject"]}
    known = {c["outcome"] for c in changes if "track_mine" not in c["subject"]}
    assert (code, unknown, known) == (0, {"undecided"}, {"faster"})


def test_what_is_no_longer_measured_is_shown_as_such_and_fails_nothing(tmp_path):
    project = made_up(tmp_path, 400).measure(range(8), slower_from(4), machine="Old")
    project.measure(range(380, 385))
    assert history(tmp_path)[0] == 1
    project.measure(range(385, 400))
    code, changes = history(tmp_path)
    assert (code, {c["outcome"] for c in changes}) == (0, {"retired"})
    site = Site(tmp_path)
    assert (site.verdict, "Old No longer measured" in site.text()) == ("Healthy", True)


def test_a_removed_benchmark_fails_nothing(tmp_path):
    project = made_up(tmp_path, 10).measure(range(8), slower_from(4))
    project.suites = {"bench_moe.Moe": {"M": [8]}}
    code, text = history_text(project.measure([8, 9]).root)
    assert (code, "2 retired" in text, "No longer measured" in text) == (0, True, True)


def test_a_run_in_which_everything_failed_is_one_finding(tmp_path):
    plain(tmp_path, (1, 5), (None, 1), suites=SUITE)
    code, text = history_text(tmp_path)
    assert (code, text.count("FAILING"), "everything in this run failed" in text) == (1, 1, True)


def test_a_plain_benchmark_that_is_now_skipped_is_no_longer_failing(tmp_path):
    project = plain(tmp_path, (1, 5), (None, 2))
    rewrite(project, 6, ".json", lambda text: text.replace("[[null]", f"[[{json.dumps(math.nan)}]"))
    assert [(c["outcome"], c["stands"]) for c in history(tmp_path)[1]] == [("skipped", False)]


def test_a_shift_of_the_whole_suite_is_one_finding_or_the_machines(tmp_path):
    plain(tmp_path / "new", (1, 8), (1.2, 6), suites=SUITE)
    code, text = history_text(tmp_path / "new")
    assert (code, text.count("SLOWER"), "to a level not seen before" in text) == (1, 1, True)
    plain(tmp_path / "back", (1.2, 6), (1, 8), (1.2, 6), suites=SUITE)
    code, changes = history(tmp_path / "back")
    assert (code, Counter(c["outcome"] for c in changes)) == (0, {"faster": 10, "environment": 10})
    plain(tmp_path / "reverted", (1, 8), (1.2, 6), (1, 6), suites=SUITE)
    assert history(tmp_path / "reverted")[0] == 0


def test_djangos_hosted_runners_are_not_blamed_on_its_commits(tmp_path):
    with tarfile.open(outside_data("django_asv_results.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    changes = history(tmp_path / "django_asv_results")[1]
    shared = [c for c in changes if c["first_after"].startswith(("3ff32c50", "7fc9db1c"))]
    assert len(shared) > 100
    assert {change["outcome"] for change in shared} == {"environment"}


def test_metpys_worst_regression_comes_first_on_a_screen_or_two():
    folder = outside_data("metpy_asv_results")
    lines = history_text(folder)[1].splitlines()
    first = next(number for number, line in enumerate(lines) if line.startswith("SLOWER"))
    assert "time_cross_section_components" in "".join(lines[first : first + 3])
    assert "TimeSuite.time_cape_cin" not in "".join(lines)
    assert len(lines) < 100 < history_text(folder, "--full")[1].count("\n")
    assert max(map(len, lines)) <= 120
