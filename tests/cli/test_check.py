"""`kernelzoo check` and `bisect` on real repositories and processes, but a clock that is not."""

import json
import signal
from pathlib import Path

import pytest

from ..toys import KERNEL_BENCHMARKS, Project, is_running, wait_until

# Time passes only when the toy says so.
CLOCK = """
import os, time, torch
now = [0.0]
time.perf_counter = lambda: now[0]
def spend(seconds): now[0] += seconds
"""


def toy(seconds=1e-3, body="pass", triple="return 3 * x"):
    return f"""{CLOCK}
def double(x):
    spend({seconds})
    {body}
    return x + x
def triple(x):
    spend(1e-3)
    {triple}
"""


STEP = """
    from contextlib import nullcontext
    from kernelzoo_bench.workload import Workload

    def stepping(function):
        return lambda state: nullcontext(lambda: function(state))

    class Step(KernelBenchmark):
        def case(self):
            return Workload(
                build=lambda draw: draw.normal(8, dtype=torch.float32),
                ours=stepping(require("toy", "double")),
                reference=stepping(lambda x: x * 2),
                probe=lambda state, set_up: (set_up(state).enter_result(),),
                truth=lambda state: (state.double() * 2,),
                memory_bytes=0,
                bytes_moved=64,
                suits_a_cpu=True,
            )
"""


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path, KERNEL_BENCHMARKS)
    project.commit(toy())
    return project


def outcomes(report):
    return {case["name"].removeprefix("bench."): case["outcome"] for case in report["cases"]}


def test_the_working_tree_is_judged_and_left_alone(project):
    project.write("src/toy/__init__.py", toy(2e-3, "y = torch.empty_like(x)", "return 3.1 * x"))
    project.write("src/toy/untracked.py", "")
    project.write("benchmarks/bench.py", KERNEL_BENCHMARKS + STEP)
    before = project.git("status", "--porcelain")
    text = project.kernelzoo("check", "--json", "../r.json", "--markdown", "../r.md", code=1)
    report = json.loads((project.root.parent / "r.json").read_text())
    assert list(outcomes(report).values()) == ["slower"] * 3 + ["wrong", "slower"]
    assert "working tree against HEAD" in text
    assert "4 cases of bench.Double, bench.Step: cpu time +100%" in text
    assert "one more buffer" in text
    assert "a wrong result: output 0" in (project.root.parent / "r.md").read_text()
    assert project.git("status", "--porcelain") == before
    assert not (project.root / "results").exists()


def test_a_crash_and_a_hang_cost_only_their_cases(project):
    project.write("benchmarks/bench.py", KERNEL_BENCHMARKS + "        timeout = 2\n")
    project.commit(toy(body="if len(x) == 16: os.abort()", triple="time.sleep(600)"))
    report = json.loads(project.kernelzoo("check", "HEAD~", "HEAD", "--format=json", code=1))
    assert list(outcomes(report).values()) == ["unchanged", "failing", "unchanged", "failing"]
    assert "signal 6" in report["cases"][1]["reason"]
    assert "no result within 2 s" in report["cases"][3]["reason"]


@pytest.mark.thorough
def test_an_acceptance_excuses_only_the_change_that_brings_it(project):
    entry = {"cases": "Double", "figure": "cpu_time", "reason": "Now twice as careful"}
    project.configure(check={"accept": [entry]})
    project.commit(toy(2e-3))
    one = ("-b", r"Double\(8")
    assert "Now twice as careful" in project.kernelzoo("check", "HEAD~", "HEAD", *one)
    project.commit(toy(4e-3))
    assert "Ignored: 1 acceptance" in project.kernelzoo("check", "HEAD~", "HEAD", *one, code=1)


def test_bisect_names_the_commit(project):
    good = project.git("rev-parse", "HEAD")
    project.commit(toy(body="'Harmless.'"))
    culprit = project.commit(toy(body="x = x * 1.5"), subject="Scale it")
    project.write("notes.txt", "Not of the package.")
    project.commit(None)
    text = project.kernelzoo("bisect", f"{good}..HEAD", "-b", r"Double\(8", code=1)
    assert text.endswith(f'The first bad commit is {culprit[:8]} "Scale it".\n')


def test_a_new_op_cannot_be_compared(tmp_path):
    project = Project(tmp_path, KERNEL_BENCHMARKS)
    project.commit(None)
    project.commit(toy())
    text = project.kernelzoo("check", "HEAD~", "HEAD", "-b", "Triple", code=2)
    assert "base skipped: toy has no triple" in text
    assert "Nothing could be compared" in text


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        (["nonesuch"], {}, "'nonesuch' is not a commit"),
        (["--", "--output=x"], {}, "'--output=x' is not a commit"),
        (["--json", "no/such/file"], {}, "not a file in an existing folder"),
        (["--config", "other.json"], {}, "other.json"),
        ([], {"check": {"thresholds": {"cpu_time": 5}}}, '"check.thresholds.cpu_time" is 5'),
    ],
)
def test_bad_usage_is_named_before_anything_is_measured(project, arguments, config, message):
    project.configure(**config)
    with project.start_kernelzoo("check", *arguments) as process:
        assert message in process.communicate()[1]
    assert process.returncode == 2


def test_no_process_outlives_a_killed_check(project, tmp_path):
    mark = tmp_path / "pid"
    project.commit(toy(triple=f"open({str(mark)!r}, 'w').write(str(os.getpid())); time.sleep(600)"))
    with project.start_kernelzoo("check", "HEAD~", "HEAD", "-b", "Triple") as process:
        wait_until(lambda: mark.exists() and mark.read_text())
        server = int(
            Path(f"/proc/{mark.read_text()}/stat").read_text().rpartition(")")[2].split()[1]
        )
        process.send_signal(signal.SIGKILL)
    wait_until(lambda: not (is_running(int(mark.read_text())) or is_running(server)), 30)


def test_a_commit_against_itself_has_not_passed_and_a_removed_benchmark_is_named(project):
    project.write("benchmarks/bench.py", KERNEL_BENCHMARKS.partition("    class Triple")[0])
    text = project.kernelzoo("check", "-b", r"Double\(8", code=2)
    assert "Nothing to compare, since head is base" in text
    assert "Removed since base, and so not checked: bench.Triple." in text


@pytest.mark.thorough
def test_asvs_own_waivers_hold_in_a_check(project):
    project.configure(regressions_thresholds={r"bench\.Double\.track_latency": 1.5})
    project.write("src/toy/__init__.py", toy(2e-3))
    assert '"regressions_thresholds"' in project.kernelzoo("check", "-b", r"Double\(8")
