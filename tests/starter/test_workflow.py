"""The GitHub Actions workflow: its form, and its shell steps against a local remote."""

import os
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


def test_a_pull_request_gets_no_rights_and_no_step_reads_users_text():
    parsed = yaml.safe_load(workflow("main"))
    assert "pull_request_target" not in parsed[True]  # YAML reads `on` as true.
    assert parsed["permissions"] == {"contents": "read"}
    assert "permissions" not in parsed["jobs"]["check"]
    steps = [step for job in parsed["jobs"].values() for step in job["steps"]]
    assert not any("${{" in step.get("run", "") for step in steps)


def test_each_new_checkout_goes_on_from_the_results_branch(clone):
    steps = [s for s in yaml.safe_load(workflow("main"))["jobs"]["history"]["steps"] if "run" in s]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

    def run_job(name):
        clone.push()
        folder = clone.home / name
        clone.git("clone", "--quiet", "--branch=main", str(clone.home / "remote.git"), str(folder))
        for step in steps:
            environ = clone.environ | {
                "PATH": path,
                "GITHUB_OUTPUT": f"{folder}.out",
                "GITHUB_SHA": "a",
            }
            environ |= dict.fromkeys(step.get("env", {}), f"{folder}.index")
            (folder / "results/here/.gitignore").unlink(missing_ok=True)  # As on a GPU.
            subprocess.run(["bash", "-ec", step["run"]], cwd=folder, env=environ, check=True)
        return Path(f"{folder}.out").read_text()

    clone.add("first")
    assert run_job("one") == "code=0\n"
    clone.add("second")
    assert run_job("two") == "code=0\n"
    assert clone.take_runs() == ["first", "second"]
    remote = f"--git-dir={clone.home / 'remote.git'}"
    stored = clone.git(remote, "ls-tree", "-r", "--name-only", "benchmark-results")
    assert (stored.count("-layered-"), "here/watch.jsonl" in stored) == (2, True)
