"""What a trace holds on a real GPU. It has a process of its own, as it does in a run."""

from pathlib import Path

import pytest

from kernelzoo_bench.schema.records import CaseId
from kernelzoo_bench.suite.runner import CaseRunner


@pytest.mark.gpu
def test_a_trace_has_every_kernel_with_its_time():
    norm = CaseId(
        "bench_norm.RMSNormTraining", {"rows": 512, "width": 4096, "dtype": "bfloat16"}, ""
    )
    sizes = {"tokens": 128, "hidden": 768, "intermediate": 3072, "dtype": "bfloat16"}
    with CaseRunner(Path(__file__).parents[2] / "benchmarks") as runner:
        first, again, mlp = (
            runner.trace(case, timeout_seconds=300)
            for case in (norm, norm, CaseId("bench_mlp.GEGLUMLP", sizes, ""))
        )
    for trace in (first, again):  # The second time, the package launches past Triton's hooks.
        names = ["rms_norm_fwd", "rms_norm_bwd", "rms_norm_bwd_weight"]
        assert [(kernel.name, kernel.launches) for kernel in trace.kernels] == [
            (n, 1) for n in names
        ]
        assert all(kernel.seconds and kernel.binary.registers for kernel in trace.kernels)
        assert trace.buffers == 4
    assert {kernel.binary is None for kernel in mlp.kernels} == {True, False}
