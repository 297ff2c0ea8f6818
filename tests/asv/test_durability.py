"""No finished result is lost to a kill or to a second run."""

import json
import os

import pytest

from kernelzoo_bench.asv import storage

from ..toys import DOUBLE, PLAIN_BENCHMARKS, Project, is_running, wait_until

HANG = """
    import os, pathlib, time

    def hang():
        if "HANG" in os.environ:
            pathlib.Path(os.environ["HANG"]).write_text(f"{os.getpid()} {os.getppid()}")
            time.sleep(600)
"""


def kill_when_it_hangs(project, *arguments):
    marker = project.root / "hanging"
    with project.start(*arguments, HANG=str(marker)) as process:
        try:
            wait_until(lambda: marker.exists() and marker.read_text())
        finally:
            process.kill()
    wait_until(lambda: not any(map(is_running, marker.read_text().split())), seconds=20)


def test_a_kill_keeps_finished_benchmarks_and_leaves_no_child(tmp_path):
    project = Project(tmp_path, PLAIN_BENCHMARKS + "\n    def track_z(): return toy.hang() or 7")
    commit = project.commit(HANG)
    kill_when_it_hangs(project, "run")
    assert project.stored(commit, "track_cost") == [1]
    project.asv("run")
    assert project.stored(commit, "track_z") == [7]


@pytest.mark.parametrize("again", [pytest.param("NEW", marks=pytest.mark.thorough), "HEAD"])
def test_a_kill_keeps_finished_cases_and_the_next_run_resumes(kernels, again):
    commit = kernels.commit(HANG + "\n    def double(x): return (len(x) == 32 and hang()) or x + x")
    kill_when_it_hangs(kernels, "run", "-b", "Double.track_latency")
    assert len(kernels.journal_entries(commit, "case")) == 2
    kernels.asv("run", again, "-b", "Double.track_latency")
    assert len(kernels.journal_entries(commit, "case")) == 3
    assert all(latency > 0 for latency in kernels.stored(commit, "Double.track_latency"))


def test_a_run_that_was_killed_while_tracing_is_finished_by_the_next(kernels):
    commit = kernels.commit(DOUBLE)
    kernels.asv("run", "-b", "Double.track_latency")
    journal = kernels.journal(commit)
    journal.path.write_text("".join(journal.path.read_text().splitlines(keepends=True)[:-1]))
    assert journal.read().pending
    output = kernels.asv("run", "-b", "Double.track_latency")
    assert "Taking up 3 cases from a run that did not finish." in output
    assert not journal.read().pending and len(kernels.journal_entries(commit, "case")) == 3


def test_two_runs_at_once_each_measure_their_own_commit(tmp_path):
    late_import = "import time\ndef track_cost():\n time.sleep(2)\n import toy\n return toy.COST"
    project = Project(tmp_path, late_import)
    commits = [project.commit(cost=cost) for cost in (1, 2)]
    with project.start("run", f"{commits[0]}^!") as one, project.start("run", "HEAD") as other:
        output = one.communicate()[0] + other.communicate()[0]
    assert [project.stored(commit, "track_cost") for commit in commits] == [[1], [2]]
    assert "Waiting for another asv run" in output


@pytest.mark.thorough
def test_a_later_failure_does_not_erase_a_result(kernels):
    commit = kernels.commit(
        "import os\ndef double(x): return 1 / 0 if 'BUSY' in os.environ else x + x"
    )
    kernels.asv("run", "-b", "Double.track_latency")
    before = kernels.stored(commit, "Double.track_latency")
    output = kernels.asv("run", "HEAD", "-b", "Double.track_latency", BUSY="1", code=2)
    assert "ZeroDivisionError" in output
    assert kernels.stored(commit, "Double.track_latency") == before


@pytest.mark.thorough
def test_a_truncated_file_is_set_aside_and_rebuilt_from_the_journal(kernels):
    commit = kernels.commit(DOUBLE)
    kernels.asv("run", "-b", "Double.track_latency")
    before, (file,) = kernels.stored(commit, "Double.track_latency"), kernels.result_files()
    stump = file.read_text()[:100]
    file.write_text(stump)
    assert "is not valid JSON" in kernels.asv("run", "-b", "Double.track_latency")
    assert kernels.stored(commit, "Double.track_latency") == before
    assert [kept.read_text() for kept in file.parent.glob("*.damaged")] == [stump]


def test_a_write_that_fails_half_way_leaves_the_old_file(tmp_path):
    path = tmp_path / "result.json"
    storage._write_json(path, {"old": 1})
    with pytest.raises(TypeError):
        storage._write_json(path, {"a": "x" * 100_000, "b": object()})
    assert json.loads(path.read_text()) == {"old": 1}
    assert list(tmp_path.iterdir()) == [path]


def test_a_write_survives_another_job_making_its_folder_first(tmp_path, monkeypatch):
    stock_mkdir = os.mkdir

    def lose_the_race(path, *args):
        stock_mkdir(path, *args)
        stock_mkdir(path, *args)

    monkeypatch.setattr(os, "mkdir", lose_the_race)
    path = tmp_path / "results" / "here" / "machine.json"
    storage._write_json(path, {"machine": "here"})
    assert json.loads(path.read_text()) == {"machine": "here"}


@pytest.mark.parametrize(
    "command",
    [
        ("run", "--quick"),
        ("run", "--dry-run"),
        ("continuous", "--quick", "HEAD~", "HEAD"),
        ("find", "--skip-save", "HEAD", "track_cost"),
    ],
)
@pytest.mark.thorough
def test_unsaved_runs_store_nothing(plain, command):
    for _ in range(3):
        plain.commit()
    assert "bench.track_cost" in plain.asv(*command)
    assert not (plain.root / "results").exists()


def test_new_takes_up_the_older_commits_of_a_killed_run_and_damaged_ones(tmp_path):
    hangs = "\n    def track_z(): return (toy.COST == 2 and toy.hang()) or 7"
    project = Project(tmp_path, PLAIN_BENCHMARKS + hangs)
    commits = [project.commit(HANG, cost=cost) for cost in (1, 2, 3)]
    kill_when_it_hangs(project, "run", "NEW")
    project.asv("run", "NEW")
    assert [project.stored(commit, "track_z") for commit in commits] == [[7]] * 3
    project.result_files(commits[0])[0].write_text("{")
    project.asv("run", "NEW")
    assert project.stored(commits[0], "track_z") == [7]
    assert "No new commits" in project.asv("run", "NEW")
