"""What format 1 stored still opens whole, and is still written with the same keys."""

import json
from pathlib import Path

from kernelzoo_bench.asv.project import load_project
from kernelzoo_bench.schema.comparisons import Cause
from kernelzoo_bench.schema.triage import TriageResult
from kernelzoo_bench.store.journal import Journal
from kernelzoo_bench.store.results import read_results
from kernelzoo_bench.store.watch_log import WatchLog
from kernelzoo_bench.suite.discovery import load_suites
from kernelzoo_bench.suite.policy import Acceptance, Policy

ROOT = Path(__file__).parents[2]
FORMAT_1 = Path(__file__).with_name("format_1")


def entries(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_watch_log_opens_and_is_written_again_alike(tmp_path):
    state = WatchLog(FORMAT_1 / "watch.jsonl").read()
    assert (state.tips, state.queued, state.measured) == ({"main": "c"}, {"b", "c"}, {"c"})
    assert (state.failures, state.unreadable_lines) == ({"b": ["a fault"]}, [])
    (record,) = state.triage_records
    cause = Cause("spill", "kernel", "kernel: spills 0 → 8 B")
    assert record.results == [TriageResult("Op(1)", "device_time", "confirmed", 1.1, [cause])]
    assert (record.good, record.bad, record.culprits, record.crept) == ("a", "c", ["b"], True)
    copy = WatchLog(tmp_path / "watch.jsonl")
    copy.add_triage(record)
    assert entries(copy.path) == entries(FORMAT_1 / "watch.jsonl")[-1:]


def test_a_journal_opens_and_is_written_again_with_all_that_it_held(tmp_path):
    (stored,) = ROOT.glob("results/NVIDIA-H100*/1a018715*.runs.jsonl")
    contents, copy = Journal(stored).read(), Journal(tmp_path / "copy")
    copy.add_run(contents.conditions)
    for measurement in contents.cases.values():
        copy.add_case(measurement)
    for trace in contents.traces.values():
        copy.add_trace(trace)
    assert contents.cases and contents.traces and not contents.unreadable_lines
    originals = entries(stored)
    for entry in entries(copy.path):
        for kernel in entry.get("trace", {}).get("kernels", []):
            assert kernel.pop("scalars") is None  # A later key, which these runs did not record.
        assert entry.get("case", {}).pop("caveat", "") == ""  # Others.
        assert entry.get("case", {}).pop("peer_turns", None) is None
        for key in ("benchmarks_digest", "libraries_digest", "copied_from"):
            assert entry.get("run", {}).pop(key, None) is None
        for timing in entry.get("case", {}).get("timings", {}).values():
            assert timing.pop("lone_seconds") == []
        assert entry in originals


def test_every_committed_result_opens_and_a_run_would_add_to_the_newest_series():
    results = read_results(ROOT / "results")
    assert all(result.journal.cases for result in results.results)
    assert results.skipped == []
    suites = load_suites(ROOT / "benchmarks")
    for name, traits in results.benchmarks.items():
        suite, _, method = name.rpartition(".")
        assert hasattr(suites[suite], method), name
        assert suites[suite].version == traits["version"], f"{name} starts a new history"


def test_a_config_with_every_key_of_ours_loads():
    project = load_project(FORMAT_1 / "asv.conf.json")
    assert project.package_dirs == ["lib/toy"]
    thresholds = Policy().thresholds | project.check_settings["thresholds"]
    assert project.policy == Policy(thresholds, 0.05, (Acceptance("Op", "host_cost", "Why", 0.1),))
