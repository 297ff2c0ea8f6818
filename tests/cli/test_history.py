"""`kernelzoo history`, on folders that are written here."""

import json
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from kernelzoo_bench.cli.main import main
from kernelzoo_bench.schema.records import Measurement, Timing
from kernelzoo_bench.store.journal import Journal

from ..made_up import GPU, case, kernel, outside_data, trace
from ..toys import Project

LATENCY = "bench.Norm.track_latency"
TRAITS = {
    LATENCY: {"kernel_case": True, "unit": "seconds"},
    "plain.track_rate": {"unit": "x", "higher_is_better": True},
}


class Folder:
    def __init__(self, path):
        self.path, self.count, self.random = path, 0, random.Random(0)
        path.mkdir(exist_ok=True)
        (path / "benchmarks.json").write_text(json.dumps(TRAITS | {"version": 2}))

    def add(self, count, ours=1.0, eager=5.0, code=None, name=LATENCY, commit=None, **run):
        version, machine = run.pop("version", "1.1"), run.pop("machine", "gpu")
        for _ in range(count):
            self.count += 1
            own = commit or f"{self.count:08d}".ljust(40, "0")
            value = ours and ours * self.random.gauss(1, 0.003)
            file = self.path / machine / f"{own[:8]}-env.json"
            file.parent.mkdir(exist_ok=True)
            data = {
                "version": 2,
                "commit_hash": own,
                "date": self.count,
                "env_name": "env",
                "params": {"machine": machine},
                "result_columns": ["result", "params", "version"],
                "results": {name: [[value], [["1"]], version]},
            }
            file.write_text(json.dumps(data))
            journal = Journal.beside(file)
            journal.add_run(replace(GPU, **{"driver": "580", "card_id": "first"} | run))
            timings = {"eager": Timing([eager], [], 0, 0)}
            journal.add_case(Measurement(case(), "ok", "" if ours else "a fault", timings))
            journal.add_trace(trace(code or kernel()))
        return self


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "results").add(10)


@pytest.fixture
def history(capsys):
    def run(folder, *options, code):
        assert main(["history", str(folder), "--format=json", *options]) == code
        return json.loads(capsys.readouterr().out)

    return run


def summary(document):
    return [
        (int(change["first_after"][:8]), change["outcome"], [c["text"] for c in change["causes"]])
        for change in document["changes"]
    ]


def test_a_step_on_the_newest_commit_is_named_with_its_cause(folder, history, capsys):
    assert summary(history(folder.path, code=0)) == []
    folder.add(1, 1.14, code=kernel(spilled_bytes=48, instructions=420))
    cause = "norm_bwd: spills 0 → 48 B, instructions 400 → 420"
    assert summary(history(folder.path, code=1)) == [(11, "slower", [cause])]
    for kind in ("table", "markdown"):
        assert main(["history", str(folder.path), f"--format={kind}"]) == 1
        text = capsys.readouterr().out
        assert all(part in text for part in ("device time +14%", cause, "Only the newest commit"))


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"eager": 6.0}, "same binary, and the baseline slowed too: suspect the machine"),
        ({"eager": 6.0, "driver": "590"}, "a new driver: 580 → 590"),
        ({"eager": 6.0, "card_id": "second"}, "a new card: first → second"),
    ],
)
def test_the_environments_steps_are_marked_and_raise_no_alarm(folder, history, change, text):
    folder.add(4, 1.2, **change)
    ((number, outcome, causes),) = summary(history(folder.path, code=0))
    assert (number, outcome, causes[0]) == (11, "environment", text)


@pytest.mark.parametrize("change", [{"driver": "590"}, {"card_id": "second"}])
def test_a_new_card_or_driver_excuses_nothing_if_the_control_held_still(folder, history, change):
    folder.add(4, 1.2, code=kernel(registers=128), **change)
    ((_, outcome, causes),) = summary(history(folder.path, code=1))
    assert (outcome, causes[0]) == (
        "slower",
        "norm_bwd: registers 96 → 128, different machine code",
    )
    assert causes[1].endswith("which is not seen to explain it")


def test_a_fleet_whose_card_always_changes_excuses_nothing(folder, history):
    for number, level in enumerate([1, 1, 1, 1, 1.3]):
        folder.add(1, level, card_id=f"card {number}")
    assert [c[:2] for c in summary(history(folder.path, code=1))] == [(15, "slower")]


def test_a_regression_that_was_undone_or_came_earlier_is_no_alarm(folder, history):
    folder.add(6, 1.5)
    assert history(folder.path, "--since", "00000011", code=0)["changes"] == []
    assert history(folder.path, "--since", "00000010", code=1)["changes"]
    folder.add(6, 1.0)
    assert [c[1] for c in summary(history(folder.path, code=0))] == ["recovered", "faster"]


def test_a_failure_that_still_holds_is_reported(folder, history):
    folder.add(2, None)
    assert summary(history(folder.path, code=1)) == [(11, "failing", ["a fault"])]
    assert summary(history(folder.add(1).path, code=0)) == []


def test_machines_and_versions_are_never_one_series(folder, history):
    folder.add(6, 2.0, machine="other").add(6, 3.0, version="1.2")
    assert history(folder.path, code=0)["summary"] == "Judged 3 series: no steps."
    assert "1 series" in history(folder.path, "-m", "other", code=0)["summary"]


def test_a_drop_is_the_regression_where_higher_is_better(tmp_path, history):
    folder = Folder(tmp_path).add(8, 2.0, name="plain.track_rate")
    assert summary(history(folder.add(5, 3.0, name="plain.track_rate").path, code=0))
    changes = summary(history(folder.add(5, 2.4, name="plain.track_rate").path, code=1))
    assert [change[1] for change in changes] == ["faster", "slower"]


def test_git_gives_the_order_and_leaves_other_branches_out(tmp_path, history):
    project = Project(tmp_path)
    commits = [project.commit(subject=f"Number {n}") for n in range(7)]
    project.git("checkout", "-b", "side", "HEAD~")
    side = project.commit(subject="Aside")
    project.git("checkout", "main")
    folder = Folder(project.root / "results").add(1, 9.0, commit=side)
    for commit in reversed(commits):
        folder.add(1, 1.5 if commit == commits[-1] else 1.0, commit=commit)
    document = history(folder.path, code=1)
    assert [change["first_after"] for change in document["changes"]] == commits[-1:]
    assert "Left out: 1" in document["notes"][0]
    assert history(folder.path, "--branch", "side", code=1)["changes"][0]["first_after"] == side


@pytest.mark.parametrize("text", ["{", "[]", '{"version": 3}', "\x00"])
def test_a_damaged_file_is_named_and_skipped(folder, history, text):
    (folder.path / "gpu" / "broken-env.json").write_text(text)
    (note,) = history(folder.path, code=0)["notes"]
    assert "broken-env.json" in note


def test_asvs_first_format_is_read(tmp_path, history):
    (tmp_path / "box").mkdir()
    for n, value in enumerate([1, 1, 1, 1, 1, 2]):
        results = {"a.time_x": value, "a.time_y": {"params": [["1", "2"]], "result": [1, value]}}
        data = {"version": 1, "commit_hash": f"{n:08d}", "date": n, "params": {}}
        (tmp_path / "box" / f"{n}.json").write_text(json.dumps(data | {"results": results}))
    changes = history(tmp_path, code=1)["changes"]
    assert [change["subject"] for change in changes] == ["a.time_x", "a.time_y(2)"]


def test_nothing_to_judge_exits_2(tmp_path, history, capsys):
    assert main(["history", str(tmp_path)]) == 2
    assert "expected the results folder of an asv project" in capsys.readouterr().err
    assert "too few points" in history(Folder(tmp_path).add(1).path, code=2)["summary"]


def test_the_committed_results_are_read_without_torch():
    script = """if True:
        import sys
        from kernelzoo_bench.cli.main import main
        main(["history", "results", "--format=json"])
        assert not {"torch", "triton"} & sys.modules.keys()
    """
    root = Path(__file__).parents[2]
    document = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=root))
    assert not any("Skipped" in note for note in document["notes"])
    assert any(change["figure"] == "peak_memory" for change in document["changes"])


def test_another_projects_results(history):
    document = history(outside_data("metpy_asv_results"), code=1)
    assert document["notes"] == []
    assert document["summary"].startswith("Judged 128 series")
    assert any("a new os" in c["text"] for change in document["changes"] for c in change["causes"])
