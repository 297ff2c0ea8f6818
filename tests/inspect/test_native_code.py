"""CUDA C++ kernels, compiled here and never run."""

import json
import shutil
import subprocess

import pytest

from kernelzoo_bench.inspect.native_code import find_binary
from kernelzoo_bench.inspect.tracer import grids_in
from kernelzoo_bench.regression.causes import explain
from kernelzoo_bench.schema.traces import Kernel

from ..made_up import trace

NAME = "void toy::scale<2>(float*, int)"
SOURCE = """
namespace toy {
template <int FACTOR> __global__ void scale(float* x, int n) { %s }
}
void launch(float* x) { toy::scale<2><<<1, 32>>>(x, 1); }
"""
LEAN = "x[threadIdx.x] *= FACTOR;"
WITH_AN_ARRAY = "float t[256]; for (int i = 0; i < 256; i++) t[i] = x[i]; x[0] = FACTOR * t[n];"


@pytest.mark.thorough
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_kernel_that_gains_a_local_array_is_explained(tmp_path):
    traces = []
    for name, body in (("lean", LEAN), ("array", WITH_AN_ARRAY)):
        (tmp_path / "kernel.cu").write_text(SOURCE % body)
        command = f"nvcc -shared -Xcompiler -fPIC -arch=sm_90 kernel.cu -o {name}.so"
        subprocess.run(command.split(), cwd=tmp_path, check=True)
        binary = find_binary(NAME, [tmp_path / f"{name}.so"], 90)
        traces.append(trace(Kernel(NAME, 1, 1e-6, [1, 1, 1], binary)))
    assert find_binary(NAME, [tmp_path / "lean.so"], 80) is None
    (cause,) = explain("device_time", *traces, before=1, after=39)
    assert cause.text.startswith("scale: registers ")
    assert "local memory 0 → 1024 B" in cause.text and "instructions" in cause.text


def test_code_that_was_not_looked_at_is_not_called_the_same():
    unseen = trace(Kernel(NAME, 1, 1e-6))
    (cause,) = explain("device_time", unseen, unseen, before=1, after=39)
    assert "the machine code of scale was not looked at" in cause.text


def test_grids_come_from_a_chrome_trace(tmp_path):
    events = [{"cat": "kernel", "name": NAME, "args": {"grid": [n, 1, 1]}} for n in (8, 9)]
    (tmp_path / "trace").write_text(json.dumps({"traceEvents": [{"name": "other"}, *events]}))
    assert grids_in(tmp_path / "trace") == {NAME: [8, 1, 1]}
