"""A setuptools project with a CUDA C++ kernel, built and measured on a GPU."""

import shutil

import pytest

from ..toys import Project

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")]

SETUP = """
    from setuptools import setup
    from torch.utils.cpp_extension import BuildExtension, CUDAExtension
    setup(
        name="toy", version="1", packages=["toy"], package_dir={"": "src"},
        ext_modules=[CUDAExtension("toy._C", ["csrc/twice.cu"])],
        cmdclass={"build_ext": BuildExtension},
    )
"""
# Without torch's headers it builds in seconds.
SOURCE = """
    #include <Python.h>
    __global__ void twice(const float* x, float* y, int zero) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        %s
    }
    static PyObject* launch(PyObject*, PyObject* arguments) {
        long x, y, size, stream;
        if (!PyArg_ParseTuple(arguments, "llll", &x, &y, &size, &stream)) return NULL;
        twice<<<size / 256, 256, 0, (cudaStream_t)stream>>>((float*)x, (float*)y, 0);
        Py_RETURN_NONE;
    }
    static PyMethodDef methods[] = {{"launch", launch, METH_VARARGS, NULL}, {NULL}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", NULL, -1, methods};
    PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&definition); }
"""
LEAN = "y[i] = 2 * x[i];"
WITH_AN_ARRAY = """
    float t[64];
    #pragma unroll 1
    for (int j = 0; j < 64; j++) t[j] = x[i] * (j + 2);
    y[i] = t[zero];
"""
PACKAGE = """
    import torch
    from . import _C
    def double(x):
        y = torch.empty_like(x)
        _C.launch(x.data_ptr(), y.data_ptr(), x.numel(), torch.cuda.current_stream().cuda_stream)
        return y
"""
BENCHMARKS = """
    import torch
    from kernelzoo_bench.asv.benchmark import KernelBenchmark
    from kernelzoo_bench.case import Case, require

    class Double(KernelBenchmark):
        def case(self):
            return Case(
                inputs=lambda draw: [draw.normal(1 << 22, dtype=torch.float32)],
                ours=require("toy", "double"),
                reference=lambda x: x * 2,
            )
"""


def test_a_kernel_that_gains_a_local_array_is_caught_and_explained(tmp_path):
    project = Project(tmp_path, BENCHMARKS)
    del project.environ["CUDA_VISIBLE_DEVICES"]
    project.write("setup.py", SETUP)
    for body in (LEAN, WITH_AN_ARRAY):
        project.write("csrc/twice.cu", SOURCE % body)
        project.commit(PACKAGE)
    project.asv("run", "ALL", "-b", "track_latency")
    print(report := project.asv("compare", "HEAD~", "HEAD", code=1))
    assert "twice" in report and "local memory 0 → 256 B" in report
