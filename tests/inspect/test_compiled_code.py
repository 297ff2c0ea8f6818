"""With no GPU, anyone's Triton kernels are compiled for sm_90, and harm to them is seen."""

import importlib
import json
import os
import subprocess
import sys

import pytest

from kernelzoo_bench.measure import triton_cache

from ..toys import Project

BENCHMARKS = """
    import torch
    from kernelzoo_bench.asv.benchmark import KernelBenchmark
    from kernelzoo_bench.case import Case, require

    class Square(KernelBenchmark):
        param_names = ["op"]
        params = [["plain", "registered", "reading"]]

        def case(self, op):
            return Case(
                inputs=lambda draw: [draw.normal(1 << 30, 64, dtype=torch.float16)],
                ours=require("toy", op),
                reference=None,
                bytes_moved=1 << 37,
            )
"""


def toy(product="tl.dot(x, x)", options="", comment=""):
    return f"""
        import torch, triton, triton.language as tl
        {comment}
        @triton.jit
        def square(x_ptr, out_ptr, BLOCK: tl.constexpr):
            index = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)
            x = tl.load(x_ptr + index)
            tl.store(out_ptr + index, {product})

        @triton.autotune([triton.Config({{}}, warps) for warps in (2, 1)], [], cache_results=True)
        @triton.jit
        def clear(out_ptr):
            tl.store(out_ptr, 0)

        def plain(x: torch.Tensor) -> torch.Tensor:
            assert x.is_cuda
            out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
            programs = torch.cuda.get_device_properties(0).multi_processor_count
            square[(programs,)](x, out, 64{options})
            clear[(1,)](out)
            return out

        registered = torch.library.custom_op("toy::square", plain, mutates_args=())
        registered.register_fake(torch.empty_like)

        def reading(x):
            return x.sum().item()
    """


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path, BENCHMARKS)
    project.commit(toy())
    return project


def test_a_check_catches_a_lost_wgmma(project):
    project.commit(toy("x * x"))
    report = json.loads(project.kernelzoo("check", "HEAD~", "HEAD", "--format=json", code=1))
    (finding,) = report["findings"]
    assert finding["cases"] == ["bench.Square('plain')", "bench.Square('registered')"]
    assert "lost wgmma" in finding["causes"][0]
    assert any("Not compiled: it needs a real GPU" in note for note in report["notes"])


@pytest.mark.thorough
def test_asv_stores_the_facts_and_sees_a_spill_but_not_a_moved_line(project):
    first = project.git("rev-parse", "HEAD")
    second = project.commit(toy("x * x", ", num_warps=1, maxnreg=24", "# A.\n        # B."))
    project.asv("run", "ALL", "-b", r"track_latency\('plain")
    (old, unmoved), (_, moved) = (
        project.journal(commit).read().traces["bench.Square('plain')"].kernels
        for commit in (first, second)
    )
    assert unmoved == moved
    assert (moved.launches, moved.binary.tiles["num_warps"]) == (1, "2")
    assert not list(project.root.parent.rglob("*.autotune.json"))
    assert (old.name, old.launches, old.grid) == ("square", 1, [132, 1, 1])
    assert old.binary.tiles == {"num_warps": "4", "num_stages": "3", "BLOCK": "64"}
    assert min(old.binary.wgmma, old.binary.registers, old.binary.shared_bytes) > 0
    assert "spills 0 → " in project.asv("compare", "HEAD~", "HEAD", code=1)
    assert "spills 0 → " in project.kernelzoo("history", code=1)


def test_a_changed_scalar_is_a_cause_and_one_that_changes_in_every_call_is_not(tmp_path):
    source = """
        import itertools, torch, triton, triton.language as tl
        steps = itertools.count(100 * ROWS, 32)

        @triton.jit
        def fill(out_ptr, rows, step, scale, BLOCK: tl.constexpr):
            tl.store(out_ptr, rows + step + scale + BLOCK)

        def plain(x):
            fill[(1,)](x, ROWS, next(steps), 0.5, 8)
    """
    project = Project(tmp_path, BENCHMARKS)
    for rows in (64, 32):
        project.commit(source.replace("ROWS", str(rows)))
    text = project.kernelzoo("check", "HEAD~", "HEAD", "-b", "plain")
    assert "fill: argument rows 64 → 32\n" in text


def test_inductor_and_the_kernels_share_one_triton_cache(tmp_path):
    script = (
        "from kernelzoo_bench.measure.triton_cache import share_triton_cache\n"
        "share_triton_cache()\n"
        "from torch._inductor.runtime.cache_dir_utils import triton_cache_dir\n"
        "print(triton_cache_dir(0))"
    )
    environ = {name: value for name, value in os.environ.items() if name != "TRITON_CACHE_DIR"}
    environ["TRITON_HOME"] = str(tmp_path)
    folder = subprocess.check_output([sys.executable, "-c", script], env=environ, text=True)
    assert folder.strip() == str(tmp_path / ".triton" / "cache")


@pytest.mark.parametrize("chosen", [None, "/my/ptxas"])
def test_each_case_starts_with_the_ptxas_that_the_process_started_with(monkeypatch, chosen):
    monkeypatch.setattr(triton_cache, "_CHOSEN_PTXAS", chosen)
    monkeypatch.setenv("TRITON_PTXAS_PATH", chosen or "/torch/bin/ptxas")
    switch = importlib.import_module("torch._inductor.runtime.compile_tasks")._set_triton_ptxas_path
    switch()
    triton_cache.restore_ptxas()
    assert os.environ.get("TRITON_PTXAS_PATH") == chosen
    assert switch.cache_info().currsize == bool(chosen)  # Inductor can switch again.
