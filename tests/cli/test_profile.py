import itertools
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kernelzoo_bench.cli.main import main
from kernelzoo_bench.inspect import trace_files
from kernelzoo_bench.inspect.profiler import summarise
from kernelzoo_bench.report.profile import as_text
from kernelzoo_bench.schema.profiles import Recording
from kernelzoo_bench.schema.records import CaseId
from kernelzoo_bench.suite.discovery import load_suites

SUITES = load_suites(Path(__file__).parents[2] / "benchmarks")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALL = "GEGLUMLPTraining(3, 64, 72, 'float16')"


@pytest.fixture
def profile(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return lambda *arguments: main(["profile", "--trace-dir", str(tmp_path), *arguments])


def events(folder):
    (path,) = folder.glob("*.json")
    return json.loads(path.read_text())["traceEvents"]


def ranges(folder):
    return [event["name"] for event in events(folder) if event.get("cat") == "user_annotation"]


@pytest.mark.parametrize("name", [name for name in SUITES if "Step" not in name])
@pytest.mark.thorough
def test_every_declared_case_at_the_users_sizes(profile, name, tmp_path, capsys):
    axes = zip(SUITES[name].param_names, SUITES[name].params, strict=True)
    sizes = [f"-p{param}=48" for param, axis in axes if type(axis[0]) is int]
    sizes = [size for size in sizes if "world_size" not in size]
    assert profile(name, *sizes) == 0
    (table,) = tmp_path.glob("*.txt")
    assert all(size.removeprefix("-p") in table.name for size in sizes)
    printed = capsys.readouterr().out
    assert table.read_text() in printed
    assert "Peak memory: " in printed
    assert ("GPU kernel" in printed) == (DEVICE == "cuda")
    assert ranges(tmp_path).count("forward") == 5


def test_only_the_active_calls_are_recorded_and_in_named_ranges(profile, tmp_path):
    assert profile(SMALL, "--wait", "2", "--warmup", "1", "--active", "3") == 0
    expected = ["forward", "backward", f"bench_mlp.{SMALL} ours"] * 3
    expected += [f"ProfilerStep#{step}" for step in (3, 4, 5)]
    assert sorted(ranges(tmp_path)) == sorted(expected)


def test_no_profile_overwrites_another(profile, tmp_path):
    assert profile(SMALL, "-i", "ours", "-i", "eager", "-p", "tokens=3,4") == 0
    assert profile(SMALL) == profile(SMALL, "--shapes") == 0
    case = "bench_mlp.GEGLUMLPTraining,tokens={},hidden=64,intermediate=72,dtype=float16"
    stems = [f"{case.format(t)},{i},uncompiled,{DEVICE}" for t in (3, 4) for i in ("ours", "eager")]
    stems += [f"{stems[0]},2", f"{stems[0]},shapes"]
    assert {p.name for p in tmp_path.iterdir()} == {s + e for s in stems for e in (".json", ".txt")}


@pytest.mark.parametrize(
    "arguments",
    [["--compile"], pytest.param(["--impl", "compile"], marks=pytest.mark.thorough)],
    ids=str,
)
def test_compilation_is_over_before_the_trace(profile, tmp_path, arguments):
    assert profile(SMALL, *arguments) == 0
    names = [event["name"] for event in events(tmp_path)]
    assert sum("Torch-Compiled Region" in name for name in names) == 5
    assert not any("dynamo_timed" in name for name in names)
    assert (",compiled," in next(tmp_path.iterdir()).name) == ("--compile" in arguments)


@pytest.mark.parametrize("wanted", [False, True])
def test_options(profile, tmp_path, wanted):
    options = ["--shapes", "--stacks", "--memory", "--tensorboard"] if wanted else []
    assert profile(SMALL, *options) == 0
    found = events(tmp_path)
    assert [
        any("Input Dims" in event.get("args", {}) for event in found),
        any(event.get("cat") == "python_function" for event in found),
        any(event["name"] == "[memory]" for event in found),
        any(tmp_path.glob("tensorboard/*/*.pt.trace.json")),
    ] == [wanted] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["GEGLU"], "expected one of these"),
        (["GEGLUMLP(3, 64)"], "expected values as in bench_mlp.GEGLUMLP(1, 768, 3072, 'bfloat16')"),
        (["GEGLUMLP(exit())"], "expected values as in"),
        ([SMALL, "-p", "rows=3"], "no selected case has a parameter 'rows'"),
        ([SMALL, "-i", "ours", "-i", "fastest"], "expected one of ours, eager, liger, compile"),
        ([SMALL, "--dtype", "float64"], "x has dtype torch.float64"),
    ],
)
def test_bad_usage_is_named_and_leaves_no_file(profile, tmp_path, capsys, arguments, message):
    assert profile(*arguments) == 2
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


PARALLEL = ["ModularMoE", "-pK=64", "-pN=32", "-pexperts=6", "-pworld_size=2", "--active=2"]


@pytest.mark.thorough
def test_a_trace_for_each_size_and_rank(profile, tmp_path):
    parts = ["-pprepare=all_to_all_batched", "-pexperts_part=batched_triton", "-pchunk_size=4"]
    assert profile(*PARALLEL, *parts, "-pM=3,5", "-ptop_k=1,2", "-pquantization=token") == 0
    found = [re.search(r"M=(\d),top_k=(\d).*rank=(\d)", p.name) for p in tmp_path.glob("*.json")]
    assert sorted(match.groups() for match in found) == [*itertools.product("35", "12", "01")]
    for path in tmp_path.glob("*.json"):
        assert "alltoall" in path.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "world_size is 2; expected 1, or prepare=all_to_all"),
        (["-pprepare=all_to_all_batched"], "AllToAllBatched gives the batched format"),
        (["-pprepare=all_to_all", "-i", "eager"], "expected one of ours"),
        (["-pprepare=all_to_all", "-pchunk_size=0"], "of 2 failed: .*chunk_size is 0"),
    ],
)
def test_bad_usage_of_ranks_is_named(profile, tmp_path, capsys, arguments, message):
    assert profile(*PARALLEL, *arguments) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not any(tmp_path.iterdir())


def test_any_parameter_stays_inside_one_file_name(tmp_path):
    values = ["../a", "..%2Fa", "a,b", "é" * 300, "é" * 301]
    claimed = [trace_files.claim(tmp_path, CaseId("s.S", {"p": v}, "1"), ["m"]) for v in values]
    assert sorted(claimed) == sorted(tmp_path.iterdir())
    assert not any(path.stem.endswith(",2") for path in claimed)


def test_driver_noise_and_ranges_are_left_out_and_overlap_counts_once():
    def event(name, device, start, end, annotation=False):
        return SimpleNamespace(
            name=name,
            device_type=SimpleNamespace(name=device),
            is_user_annotation=annotation,
            is_python_function=False,
            time_range=SimpleNamespace(start=start, end=end, elapsed_us=lambda: end - start),
            input_shapes=[],
            self_cpu_time_total=end - start,
            self_cpu_memory_usage=0,
            self_device_memory_usage=0,
        )

    found = [
        event("first", "CUDA", 0, 60),
        event("second", "CUDA", 50, 90),
        event("forward", "CUDA", 0, 90, annotation=True),
        event("Command Buffer Full", "CUDA", 0, 900),
        event("Command Buffer Full", "CPU", 0, 900),
        event("aten::mm", "CPU", 0, 8),
    ]
    text = as_text(summarise(found, Recording(0, 1, 2, False, False, False), 2**20), top=1)
    rows = [line.split() for line in text.splitlines() if "%" in line]
    assert rows == [
        ["30.0", "60.0%", "0.5", "first"],
        ["20.0", "40.0%", "0.5", "(1", "more)"],
        ["4.0", "100.0%", "0.5", "aten::mm"],
    ]
    assert "GPU busy: 45.0 µs" in text


@pytest.mark.gpu
def test_each_kernel_of_each_active_call_is_in_the_table(profile, capsys):
    assert profile("GEGLUMLP", "-p", "tokens=16") == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "_fwd" in line]
    assert sorted(row[2:] for row in rows)[:2] == [
        ["1", "down_projection_fwd"],
        ["1", "gated_projection_fwd"],
    ]
