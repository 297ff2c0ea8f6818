"""The GitHub Actions workflow: its form, and its shell steps against a local remote."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from kernelzoo_bench.starter.scaffold import WORKFLOW, workflow

ROOT = Path(__file__).parents[2]
CI = ROOT / ".github/workflows/ci.yml"


def test_ours_is_the_one_that_users_get():
    assert (ROOT / WORKFLOW).read_text() == workflow("main", setup="scripts/setup peers")


@pytest.mark.parametrize(
    "text",
    [workflow("main", setup="scripts/setup"), workflow("it's", "a b"), CI.read_text()],
    ids=["ours", "a user's", "ci"],
)
def test_actionlint_accepts_it(text):
    if not shutil.which("actionlint"):
        pytest.skip("needs actionlint on the PATH")
    command = ["actionlint", "-config-file", ROOT / ".github/actionlint.yaml", "-"]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_a_pull_request_may_only_comment_and_no_step_reads_users_text():
    parsed = yaml.safe_load(workflow("main"))
    assert "pull_request_target" not in parsed[True]  # YAML reads `on` as true.
    assert parsed["permissions"] == {"contents": "read"}
    assert parsed["jobs"]["check"]["permissions"] == {"contents": "read", "pull-requests": "write"}
    assert ["env" in step for step in parsed["jobs"]["check"]["steps"]][-2:] == [False, True]
    steps = [step for job in parsed["jobs"].values() for step in job["steps"]]
    assert not any("${{" in step.get("run", "") for step in steps)


def evaluated(expression, action, label, fork):
    """GitHub's `&&` and `||` return an operand, as Python's `and` and `or` do."""
    known = {
        "github.event_name": "pull_request",
        "github.event.action": action,
        "github.event.label.name": label,
        "github.event.pull_request.number": 7,
        "github.event.pull_request.head.repo.full_name": "fork" if fork else "ours",
        "github.repository": "ours",
    }
    text = re.sub(r"github[\w.]+", lambda name: repr(known[name[0]]), " ".join(expression.split()))
    return eval(text.replace("&&", "and").replace("||", "or"))


@pytest.mark.parametrize(
    ("action", "label", "fork", "runs"),
    [
        ("synchronize", "", False, True),
        ("synchronize", "", True, False),
        ("labeled", "run-on-gpu", True, True),
        ("labeled", "docs", False, False),
        ("labeled", "docs", True, False),
    ],
)
def test_another_label_neither_cancels_a_check_nor_passes_for_one(action, label, fork, runs):
    job = yaml.safe_load(workflow("main"))["jobs"]["check"]

    def filled(text):
        return re.sub(
            r"(?s)\$\{\{(.*?)\}\}", lambda m: str(evaluated(m[1], action, label, fork)), text
        )

    assert evaluated(job["if"], action, label, fork) == runs
    assert (filled(job["name"]) == "check") == runs
    assert (filled(job["concurrency"]["group"]) == "check-7-") == (label != "docs")


def run_history_job(clone, name):
    """Return the job's outputs, and the names of the steps that failed."""
    clone.push()
    folder, temp, failed = clone.home / name, clone.home / f"{name}.temp", []
    clone.git("clone", "--quiet", "--branch=main", str(clone.home / "remote.git"), str(folder))
    kept, junk = [folder / ".venv/a", folder / ".asv/a"], folder / "junk/a"
    for path in (*kept, junk, temp / "out"):
        path.parent.mkdir()
        path.touch()
    path = f"{clone.home / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    environ = {"PATH": path, "RUNNER_TEMP": temp, "GITHUB_OUTPUT": temp / "out", "GITHUB_SHA": "a"}
    checkout, *steps = yaml.safe_load(workflow("main"))["jobs"]["history"]["steps"]
    for step in filter(lambda step: "run" in step, steps):
        index = {name: temp / "index" for name in step.get("env", {}) if name == "GIT_INDEX_FILE"}
        (folder / "results/here/.gitignore").unlink(missing_ok=True)  # As on a GPU.
        command = ["bash", "-ec", step["run"]]
        if subprocess.run(command, cwd=folder, env=clone.environ | environ | index).returncode:
            failed.append(step["name"])
    assert checkout["with"]["clean"] is False
    assert [path.exists() for path in (*kept, junk)] == [True, True, False]
    return (temp / "out").read_text(), failed


def test_each_new_checkout_goes_on_from_the_results_branch(clone):
    clone.add("first")
    assert run_history_job(clone, "one") == ("code=0\n", [])
    clone.add("second")
    assert run_history_job(clone, "two") == ("code=0\n", [])
    assert clone.take_runs() == ["first", "second"]
    remote = f"--git-dir={clone.home / 'remote.git'}"
    stored = clone.git(remote, "ls-tree", "-r", "--name-only", "benchmark-results")
    assert (stored.count("-layered-"), "here/watch.jsonl" in stored) == (2, True)


def test_a_crashed_run_does_not_deploy_the_site_that_was_checked_out(clone):
    clone.write("html/index.html", "stale")
    clone.git("add", "--force", "html")
    clone.add("first")
    clone.write("../bin/kernelzoo", "#!/bin/sh\nexit 139\n")
    (clone.home / "bin/kernelzoo").chmod(0o755)
    assert run_history_job(clone, "one") == ("code=139\n", ["Measure and publish"])
