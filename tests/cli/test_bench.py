import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kernelzoo_bench.cli.main import main

from ..toys import KERNEL_BENCHMARKS, Project


def bench(project, pattern):
    return subprocess.run(
        [Path(sys.executable).with_name("kernelzoo"), "bench", "--quick", "-b", pattern],
        cwd=project.root,
        env=project.environ | {"PYTHONPATH": f"src:{project.environ.get('PYTHONPATH', '')}"},
        capture_output=True,
        text=True,
    )


@pytest.mark.thorough
def test_our_own_cases_run_away_from_the_checkout_at_the_users_sizes(tmp_path):
    command = [Path(sys.executable).with_name("kernelzoo"), "bench", "--quick", "-b", r"\.RMSNormT"]
    sizes = ["-p", "rows=3", "-p", "width=40", "--dtype", "fp16"]
    files = ["--json", "out.json", "--markdown", "out.md"]
    done = subprocess.run([*command, *sizes, *files], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "[1/1] bench_norm.RMSNormTraining(3, 40, 'float16')" in done.stderr
    assert "speedup" in done.stdout
    assert ("No GPU" in done.stdout) != torch.cuda.is_available()
    assert "### bench_norm.RMSNormTraining" in (tmp_path / "out.md").read_text()
    (case,) = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert case["latency_seconds"] > 0
    assert {*case["timings"], *case["absent_peers"]} >= {"ours", "eager", "liger", "compile"}


@pytest.mark.parametrize(
    ("source", "code", "message"),
    [
        ("def triple(x): return x * 3", 0, "speedup"),
        ("def triple(x): return x * 4", 1, "Wrong: output 0"),
        ("def triple(x): raise KeyError('planted')", 2, "Failed: KeyError: 'planted'"),
        ("", 2, "Skipped: toy has no triple"),
    ],
)
def test_exit_codes(tmp_path, source, code, message):
    project = Project(tmp_path, KERNEL_BENCHMARKS)
    project.commit(source)
    done = bench(project, "Triple")
    assert done.returncode == code, done.stderr
    assert message in done.stdout


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.thorough
def test_a_run_that_is_stopped_repeatedly_prints_the_cases_that_it_finished(tmp_path, stop):
    project = Project(tmp_path, KERNEL_BENCHMARKS)
    project.commit(f"""
        import os, time
        command = os.getppid()

        def double(x):
            while len(x) == 32:
                os.kill(command, {stop.value})
                time.sleep(0.001)
            return x + x
    """)
    done = bench(project, "Double")
    assert done.returncode == 2
    assert [line.split()[0] for line in done.stdout.splitlines() if "×" in line] == ["8", "16"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-b", "("], "not a regular expression"),
        (["-b", "nothing"], "no case matches"),
        (["-p", "rows"], "NAME=V1,V2"),
        (["-p", "rows=many"], "rows is 'many'"),
        (["-p", "rows=-1"], "expected 0 or more"),
        (["-p", "depth=3"], "no selected case has a parameter 'depth'"),
        (["--iterations", "0"], "--iterations is 0; expected 1 or more"),
        (["--warmup", "-1"], "--warmup is -1; expected 0 or more"),
        (["--dtype", "float17"], "dtype is 'float17'"),
        (["--benchmarks", "nowhere"], "no __init__.py"),
        (["--json", "nowhere/out.json"], "existing folder"),
    ],
)
def test_bad_usage_is_named(arguments, message, capsys):
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_the_add_norm_grid_is_whole(capsys):
    assert main(["bench", "--list", "-b", "FusedAddRMSNorm"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == (4 * 6 + 1) * 2


@pytest.mark.thorough
def test_the_fp8_blocks_print_their_regions_for_the_counts_given(tmp_path):
    command = [Path(sys.executable).with_name("kernelzoo"), "bench", "-b", "FP8(Gated|Residual)"]
    command += ["-p", "M=3", "-p", "hidden=32", "-p", "intermediate=64", "--json", "out.json"]
    command += ["--warmup", "1", "--iterations", "4"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"region +M .* kernel µs +eager µs .* speedup", done.stdout)
    cases = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert [case["case"]["params"]["region"] for case in cases] == ["gated", "residual"]
    assert [len(case["timings"]["ours"]["latency_seconds"]) for case in cases] == [4, 4]
