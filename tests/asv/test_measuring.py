"""How declared cases become asv results."""

import json
import math

import pytest

from ..toys import DOUBLE

BOTH = DOUBLE + "def triple(x): return x * 3\n"
COUNTING = """
    import os

    def double(x):
        with open(os.environ["CALLS"], "a") as log:
            print(os.getpid(), file=log)
        return x + x

    triple = lambda x: x * 3
"""


def test_one_process_measures_all_cases_and_each_class_keeps_its_own(kernels, tmp_path):
    commit = kernels.commit(COUNTING)
    output = kernels.asv("run", "-b", "track_", CALLS=str(tmp_path / "calls"))
    assert len(set((tmp_path / "calls").read_text().split())) == 1
    assert "No GPU" in output
    assert kernels.stored(commit, "Double.track_peak_memory") == [32, 64, 128]
    assert kernels.stored(commit, "Triple.track_peak_memory")[0] >= 256
    for benchmark in ("Double.track_latency", "Double.track_speedup"):
        assert [len(samples) for samples in kernels.stored(commit, benchmark, "samples")] == [
            21
        ] * 3
        assert all(kernels.stored(commit, benchmark, "stats_ci_99_a"))
    described = json.loads((kernels.root / "results/benchmarks.json").read_text())
    assert described["bench.Double.track_peak_memory"]["unit"] == "bytes"
    assert described["bench.Double.track_speedup"]["higher_is_better"]
    assert {"torch", "triton"} <= kernels.journal(commit).read().conditions.versions.keys()


@pytest.mark.thorough
def test_extra_rounds_do_not_count_samples_twice(kernels):
    commit = kernels.commit(BOTH)
    kernels.asv("run", "-b", "Triple.track_latency", "-a", "rounds=2")
    assert len(kernels.stored(commit, "Triple.track_latency", "samples")[0]) == 21


@pytest.mark.thorough
def test_time_call_covers_headline_shapes_and_sets_up_once(kernels, tmp_path):
    source = (kernels.root / "benchmarks/bench.py").read_text()
    counted = (
        f"def case(self, size):\n        print(size, file=open({str(tmp_path / 'made')!r}, 'a'))"
    )
    kernels.write("benchmarks/bench.py", source.replace("def case(self, size):", counted))
    commit = kernels.commit(BOTH)
    kernels.asv("run", "-b", "Double.time_call")
    assert kernels.stored(commit, "Double.time_call", "params") == [["8"]]
    assert len(kernels.stored(commit, "Double.time_call", "samples")[0]) >= 10
    assert (tmp_path / "made").read_text().split() == ["8"]


@pytest.mark.thorough
def test_a_comment_in_a_benchmark_keeps_its_history(kernels):
    kernels.commit(BOTH)
    path, described = kernels.root / "benchmarks/bench.py", kernels.root / "results/benchmarks.json"

    def versions_after(old, new):
        path.write_text(path.read_text().replace(old, new))
        kernels.asv("run", "-b", "just-discover")
        return {b["version"] for b in json.loads(described.read_text()).values() if b != 2}

    assert versions_after("return Case(", "return Case(  # A comment.") == {"1.1"}
    assert versions_after("params = [[64]]", "revision = 2") == {"1.1", "1.2"}


@pytest.mark.thorough
def test_a_missing_op_is_skipped_and_a_broken_package_fails(kernels):
    no_package, lacking, broken = (
        kernels.commit(s) for s in (None, DOUBLE, "import no_such_module")
    )
    output = kernels.asv("run", "ALL", "-b", "Triple.track_latency", code=2)
    assert math.isnan(kernels.stored(no_package, "Triple.track_latency")[0])
    assert math.isnan(kernels.stored(lacking, "Triple.track_latency")[0])
    assert kernels.stored(broken, "Triple.track_latency") is None
    assert "toy has no triple" in output
    assert "No module named 'no_such_module'" in output


def test_a_wrong_result_is_never_timed_and_fails_the_comparison(kernels):
    kernels.commit(DOUBLE)
    kernels.git("checkout", "-b", "feature")
    wrong = kernels.commit("def double(x): return x * (2.001 if len(x) == 8 else 2)")
    output = kernels.asv("run", "-b", "Double.(time_call|track_error)", code=2)
    assert "Double(8) wrong: output 0 has a relative L2 error" in output
    assert kernels.stored(wrong, "Double.time_call") is None
    assert kernels.stored(wrong, "Double.track_error") == [None, 0, 0]
    assert "Failed: 1 failing" in kernels.asv("compare", "main", "HEAD", code=1)


@pytest.mark.thorough
def test_a_bare_run_measures_only_what_is_missing(kernels):
    commit = kernels.commit(DOUBLE)
    kernels.asv("run", "-b", r"Double.track_latency\(16")
    first = kernels.stored(commit, "Double.track_latency")[1]
    kernels.asv("run")
    latencies = kernels.stored(commit, "Double.track_latency")
    assert latencies[1] == first
    assert all(latency > 0 for latency in latencies)
    assert "Already measured" in kernels.asv("run")
    assert len(kernels.journal_entries(commit, "case")) == 4


@pytest.mark.parametrize("rest", [(), ("HEAD^!", "--skip-existing")], ids=["tips", "a range"])
def test_a_run_without_a_selection_keeps_to_the_routine_cases(kernels, rest):
    path = kernels.root / "benchmarks/bench.py"
    path.write_text(path.read_text().replace("32]]", '32]]\n    routine = {"size": [16]}'))
    commit = kernels.commit(BOTH)
    assert "2 of 4 cases are routine" in kernels.asv("run")
    assert [*kernels.journal(commit).read().cases] == ["bench.Double(16)", "bench.Triple(64)"]
    kernels.asv("run", *rest, "-b", ".")
    assert kernels.stored(commit, "Double.track_peak_memory") == [32, 64, 128]
    assert len(kernels.journal_entries(commit, "case")) == 4


@pytest.mark.thorough
def test_the_benchmarks_work_without_the_plugin(kernels):
    kernels.commit(BOTH)
    kernels.configure(plugins=[], environment_type="existing")
    kernels.asv("machine", "--yes")
    search = f"{kernels.root / 'src'}:{kernels.environ.get('PYTHONPATH', '')}"
    kernels.asv("run", "-b", "Triple.track_error", "--set-commit-hash=HEAD", ASV_PYTHONPATH=search)
    assert 0 < kernels.stored("", "Triple.track_error")[0] < 1e-7
