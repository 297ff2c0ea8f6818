"""`kernelzoo backfill`, with submitit's local executor and with made-up GPUs."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from kernelzoo_bench.cli.main import main
from kernelzoo_bench.service import backfill, clusters
from kernelzoo_bench.service.idle import IdlePolicy
from kernelzoo_bench.service.job import BackfillJob
from kernelzoo_bench.service.measurer import Measured

from ..site.sites import made_up
from ..toys import is_running, wait_until
from .clones import HANG

LOCAL = ("backfill", "main", "--executor", "local")


def test_jobs_merge_into_one_history_and_a_failed_one_is_retried(clone):
    commits = [clone.add(name, cost) for cost, name in enumerate("abc", 1)]
    clone.hook("b", "hook.unlink(); os.kill(os.getpid(), 9)")
    output = clone.run(*LOCAL, "--jobs", "2")
    assert (output.count("Trying again"), sorted(clone.take_runs())) == (1, ["a", "b", "c"])
    assert [clone.stored(commit, "track_cost") for commit in commits] == [[1], [2], [3]]


@pytest.mark.thorough
def test_a_kill_leaves_no_job_and_the_next_run_does_the_rest(clone):
    broken = clone.add("broken", source="import no_such_module")
    clone.add("a")
    clone.add("b")
    clone.hook("a", HANG)
    hanging = clone.home / "hanging"
    with clone.start_kernelzoo(*LOCAL) as process:
        wait_until(lambda: hanging.exists() and hanging.read_text())
        process.kill()
    wait_until(lambda: not is_running(int(hanging.read_text())))
    output = clone.run(*LOCAL, "--retries", "0", code=1)
    assert "Measuring 2 commits" in output
    assert f"With cases that fail or are wrong: {broken[:8]}" in output
    assert clone.take_runs() == ["b", "a"]


def test_each_gpu_has_one_job_and_a_failed_job_moves_to_another(tmp_path, monkeypatch):
    monkeypatch.setattr(clusters, "visible_gpus", lambda: [("H100", "good"), ("H100", "bad")])
    monkeypatch.setattr(backfill, "_POLL_SECONDS", 0)
    cluster, running, placed = clusters.Local(None, 5), set(), []

    def worker(gpu, role, config, env_dir, commit, *others):
        assert gpu not in running
        running.add(gpu)
        placed.append((commit, gpu))
        outcome = Measured(True, "") if gpu == "GPU-good" else "a fault"
        return SimpleNamespace(
            ask=lambda job: None,
            has_answer=lambda: True,
            answer=lambda: running.remove(gpu) or outcome,
        )

    monkeypatch.setattr(clusters, "new_python", lambda environ: environ["CUDA_VISIBLE_DEVICES"])
    monkeypatch.setattr(clusters, "Worker", worker)
    monkeypatch.setattr(clusters, "stop_all", lambda workers: None)
    jobs = [BackfillJob(Path(), tmp_path / name, name, [], IdlePolicy(0)) for name in "abcd"]
    outcomes = backfill.run_jobs(jobs, cluster, 1, print, lambda job: None)
    assert all(outcomes[name].clean for name in "abcd")
    assert len(set(placed)) == len(placed) > 4
    with pytest.raises(clusters.ClusterError, match="each needs a GPU and there are 2"):
        clusters.Local(3, 5)


def test_slurm_is_asked_for_one_gpu_and_a_vanished_job_is_noticed(tmp_path, monkeypatch):
    tools = {
        "srun": "",
        "squeue": "",
        "sbatch": f'cp "$1" {tmp_path}/script; echo Submitted batch job 7',
    }
    for name, body in tools.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(clusters, "_RESULT_SECONDS", 0)
    cluster = clusters.Slurm(
        tmp_path / "jobs", None, 30, {"partition": "h100", "cpus-per-task": ""}
    )
    job = BackfillJob(Path(), tmp_path / "env", "abc", [], IdlePolicy(0))
    outcomes = backfill.run_jobs([job], cluster, 0, print, lambda job: None)
    assert "ended without a result" in outcomes["abc"]
    script = (tmp_path / "script").read_text()
    assert all(f"#SBATCH --{o}" in script for o in ("gpus-per-node=1", "partition=h100", "time=30"))
    assert "cpus-per-task" not in script


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [("main~3..main", [9, 8, 7]), ("main --steps 4", [9, 6, 3, 0]), ("main --steps 1", [9])],
)
def test_which_commits(tmp_path, monkeypatch, capsys, arguments, expected):
    monkeypatch.chdir(made_up(tmp_path, 10).root)
    assert main(["backfill", "--list", *arguments.split()]) == 0
    assert [int(line.split()[-1]) for line in capsys.readouterr().out.splitlines()] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("v9..main", "RANGE is 'v9..main'"),
        ("main..main", "no commit to measure"),
        ("main -b (", "not a regular expression"),
        ("main --executor local --slurm a=b", "no meaning"),
    ],
)
def test_a_mistake_is_named(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(made_up(tmp_path, 2).root)
    assert main(["backfill", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
