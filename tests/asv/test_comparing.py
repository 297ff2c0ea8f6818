"""compare, continuous and find."""

import shlex
import shutil
import subprocess
import sys

import pytest

from ..toys import PLAIN_BENCHMARKS, Project


def row(output, benchmark):
    (line,) = [line for line in output.splitlines() if line.startswith("|") and benchmark in line]
    return [cell.strip() for cell in line.split("|")[1:5]]


def two_sides(project, **change):
    project.commit()
    project.git("checkout", "-b", "feature")
    project.commit(**change)


@pytest.mark.parametrize(
    ("change", "name", "expected", "code"),
    [
        ({"speedup": 2.5}, "speedup", ["-", "2.01×", "2.512×", "1.25"], 0),
        ({"speedup": 1.6}, "speedup", ["+", "2.01×", "1.608×", "0.80"], 1),
        ({"cost": 4 / 3}, "cost", ["+", "1", "1.333", "1.33"], 1),
        ({"cost": 0.5}, "cost", ["-", "1", "0.5", "0.50"], 0),
        ({"cost": 1.05}, "cost", ["?", "1", "1.05", "1.05"], 0),
    ],
)
def test_direction_and_exit_code(plain, change, name, expected, code):
    two_sides(plain, **change)
    for command in ("continuous", "compare"):
        output = plain.asv(command, "main", "HEAD", "--no-only-changed", code=code)
        assert row(output, name) == expected


def test_what_was_typed_is_told_from_a_default(plain):
    two_sides(plain, cost=1.05)
    plain.asv("run")
    output = plain.asv("compare", "main", "HEAD")
    assert output.startswith("Passed: 1 undecided, 1 unchanged.") and "|" not in output
    assert plain.asv("compare", "main", "HEAD", "-f", "1.1").startswith("Passed: 2 unchanged.")
    assert plain.asv("compare", "main", "HEAD", "--factor=1.04", code=1).startswith("Failed")
    assert "expected 1 or more" in plain.asv("compare", "main", "HEAD", "-f", "0.05", code=2)
    assert "no results on A" in plain.asv("compare", "HEAD", "HEAD", "-m", "A", "-mB", code=2)


def test_a_reader_that_has_gone_causes_no_traceback(plain):
    two_sides(plain)
    plain.asv("run")
    command = f"{shlex.quote(sys.executable)} -u -m asv compare main HEAD | true"
    done = subprocess.run(
        command, shell=True, cwd=plain.root, env=plain.environ, capture_output=True
    )
    assert done.stderr == b""


def test_continuous_gives_a_failure_its_verdict(plain):
    two_sides(plain, source="del COST")
    assert "Failed: 1 failing" in plain.asv("continuous", "main", "HEAD", code=1)


def test_the_host_clock_needs_a_larger_change(tmp_path):
    project = Project(tmp_path, PLAIN_BENCHMARKS + "\n    track_cost.host_clock = True")
    for cost in (1, 1.3, 3):
        project.commit(cost=cost)
    project.asv("run", "ALL")
    assert "1 undecided" in project.asv("compare", "HEAD~2", "HEAD~")
    assert "1 worse" in project.asv("compare", "HEAD~", "HEAD", code=1)


@pytest.mark.thorough
def test_compare_picks_this_machine_and_says_what_to_run(plain):
    two_sides(plain)
    plain.asv("run", "-m", "elsewhere")
    plain.asv("run", "main^!")
    missing = plain.asv("compare", "main", "HEAD", code=2)
    assert "asv run 'HEAD^!'" in missing
    assert "-m elsewhere" in missing
    plain.asv("run", "HEAD^!")
    assert "Machine: cpu-" in plain.asv("compare", "main", "HEAD")
    assert "Machine: elsewhere" in plain.asv(
        "compare", "main", "HEAD", "-m", "elsewhere", "--split"
    )
    assert "not a commit" in plain.asv("compare", "main", "nonesuch", code=2)


def test_different_environments_are_named_not_compared(plain):
    two_sides(plain)
    plain.asv("run", "main^!")
    plain.configure(matrix={"env": {"FLAG": ["1"]}})
    plain.asv("run", "HEAD")
    output = plain.asv("compare", "main", "HEAD", code=2)
    assert "FLAG1" in output
    assert "asv continuous" in output


def test_different_versions_cannot_be_judged(plain):
    two_sides(plain)
    for version, commit in enumerate(("main^!", "HEAD")):
        plain.write("benchmarks/bench.py", f"{PLAIN_BENCHMARKS}\n    version = {version}")
        plain.asv("run", commit)
    assert "Nothing could be compared" in plain.asv("compare", "main", "HEAD", code=2)


@pytest.mark.thorough
def test_find_looks_for_the_drop_in_a_speedup(plain):
    commits = [plain.commit(speedup=speedup) for speedup in (2, 2, 1.5, 1.5, 1.5, 1.5, 3)]
    assert f"regression found: {commits[2][:8]}" in plain.asv("find", "HEAD", "track_speedup")
    shutil.rmtree(plain.root / "results")
    output = plain.asv("find", "--invert", "HEAD", "track_speedup")
    assert f"improvement found: {commits[6][:8]}" in output


def test_find_uses_the_configured_launch_method(tmp_path):
    project = Project(
        tmp_path, "import sys\ndef track_forked(): return int('run_server' in sys.argv)"
    )
    commits = [project.commit() for _ in range(3)]
    project.asv("find", "HEAD", "track_forked")
    assert project.stored(commits[1], "track_forked") == [1]


@pytest.mark.thorough
def test_find_names_the_commit_that_added_a_buffer(kernels):
    lean, wasteful = "def double(x): return x + x", "def double(x): return x.clone() + x"
    commits = [kernels.commit(source) for source in (lean, wasteful, wasteful)]
    output = kernels.asv("find", "HEAD", r"Double.track_peak_memory\(16")
    assert f"regression found: {commits[1][:8]}" in output
