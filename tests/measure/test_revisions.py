"""A reminder for whoever changes a timer or a case: decide whether its history still holds.

asv compares results only within one benchmark version, and ours are explicit. If the change alters
what is measured, raise HARNESS_REVISION or the class's `revision`. A new parameter axis always
needs that; a new value on an axis does not. Either way, then record the new fingerprint here.
"""

import ast
import hashlib
import sys
from pathlib import Path

import pytest

from kernelzoo_bench.suite.discovery import load_suites

ROOT = Path(__file__).parents[2]
REVIEWED = {
    "benchmarks/bench_fp8.py": "f0d65d68",
    "benchmarks/bench_gemma.py": "92425914",
    "benchmarks/bench_llama.py": "8751de66",
    "benchmarks/bench_loss.py": "74cebcd0",
    "benchmarks/bench_mlp.py": "781d4916",
    "benchmarks/bench_moe.py": "e93d4377",
    "benchmarks/bench_norm.py": "100d7b9e",
    "benchmarks/bench_optim.py": "71933254",
    "benchmarks/bench_qwen.py": "3e8290ef",
    "benchmarks/bench_rope.py": "371f41a2",
    "benchmarks/bench_scaled_mm.py": "8ca5c214",
    "benchmarks/cards.py": "92e153cd",
    "benchmarks/decoding.py": "19f55aaa",
    "benchmarks/fine_tuning.py": "3996b98d",
    "benchmarks/fp8_peers.py": "45ee662e",
    "benchmarks/hub_peers.py": "dcf60a70",
    "benchmarks/llama_peers.py": "6fc1ab7d",
    "benchmarks/moe_peers.py": "14e82c0f",
    "benchmarks/peers.py": "70048858",
    "benchmarks/quack_peers.py": "34bdd65d",
    "benchmarks/references/fp8.py": "e72d82cd",
    "benchmarks/references/loss.py": "ab2bd501",
    "benchmarks/references/mlp.py": "e0a2e4db",
    "benchmarks/references/moe.py": "ab9e0758",
    "benchmarks/references/norm.py": "9f40aabe",
    "benchmarks/references/rotary.py": "d4b60947",
    "benchmarks/references/scaled_mm.py": "c63db214",
    "benchmarks/scaled_mm_peers.py": "ea130636",
    "benchmarks/steps.py": "2100dcb4",
    "src/kernelzoo_bench/case.py": "9d4f90f6",
    "src/kernelzoo_bench/measure/accuracy.py": "675fc5f7",
    "src/kernelzoo_bench/measure/ceilings.py": "12872c92",
    "src/kernelzoo_bench/measure/harness.py": "a59ba0a0",
    "src/kernelzoo_bench/measure/memory.py": "10294f5d",
    "src/kernelzoo_bench/measure/process.py": "d1f50257",
    "src/kernelzoo_bench/measure/rotating_buffers.py": "e959de30",
    "src/kernelzoo_bench/measure/rounds.py": "752cb21b",
    "src/kernelzoo_bench/measure/sizes.py": "36ed174b",
    "src/kernelzoo_bench/measure/sampler.py": "4e3afc3e",
    "src/kernelzoo_bench/measure/timers.py": "cd920f8d",
    "src/kernelzoo_bench/measure/waiting.py": "50bb3944",
    "src/kernelzoo_bench/measure/workloads.py": "b907c4ba",
    "src/kernelzoo_bench/schema/effort.py": "6640b7e0",
    "src/kernelzoo_bench/workload.py": "04d1f4c9",
}
NO_TIMERS = ("__init__", "card", "host", "peer_choice", "triton_cache")
"""Every other file of `measure/` counts, so that a new timer cannot be missed."""


def fingerprint(source):
    """Hash the code, but not its comments, docstrings, messages or layout."""

    def parts(node):
        docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if not (docstring or isinstance(node, ast.JoinedStr)):
            yield type(node).__name__
            yield from (v for _, v in ast.iter_fields(node) if isinstance(v, str | int | float))
            for child in ast.iter_child_nodes(node):
                yield from parts(child)

    return hashlib.sha256(repr(list(parts(ast.parse(source)))).encode()).hexdigest()[:8]


def watched():
    tracker = ROOT / "src/kernelzoo_bench"
    timers = [path for path in tracker.glob("measure/*.py") if path.stem not in NO_TIMERS]
    timers += [tracker / name for name in ("case.py", "workload.py", "schema/effort.py")]
    cases = [path for path in ROOT.glob("benchmarks/**/*.py") if path.name != "__init__.py"]
    return sorted(str(p.relative_to(ROOT)) for p in [*timers, *cases])


@pytest.mark.parametrize("name", watched())
def test_a_change_has_been_reviewed(name):
    assert fingerprint((ROOT / name).read_text()) == REVIEWED.get(name), __doc__


def test_only_code_changes_a_fingerprint():
    assert fingerprint("n = 21") == fingerprint('"""Rounds."""\nn = (21)  # Odd.')
    assert fingerprint("n = 21") != fingerprint("n = 11")


def test_cases_are_declared_without_looking_at_the_machine(monkeypatch):
    """benchmarks.json is shared by all machines, and each run overwrites it."""

    def forbidden(*arguments):
        raise AssertionError("a benchmark module asked about the GPU as it was imported")

    for name in ("is_available", "device_count", "get_device_properties"):
        monkeypatch.setattr(f"torch.cuda.{name}", forbidden)
    for name in [name for name in sys.modules if name.startswith("benchmarks.bench_")]:
        monkeypatch.delitem(sys.modules, name)
    assert load_suites(ROOT / "benchmarks")
