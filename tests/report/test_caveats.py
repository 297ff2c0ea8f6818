"""Every report marks a case that is not held to the usual standard of accuracy."""

import pytest

from ..site.sites import Site
from ..toys import DOUBLE, Project

BENCHMARKS = """
    from kernelzoo_bench.asv.benchmark import KernelBenchmark
    from kernelzoo_bench.case import Case, require

    class Double(KernelBenchmark):
        param_names = ["kind"]
        params = [["loose", "bare"]]

        def case(self, kind):
            loose = {"reference": lambda x: x * 2.001, "tolerance": 0.01}
            return Case(
                inputs=lambda draw: [draw.normal(8)],
                ours=require("toy", "double"),
                **(loose if kind == "loose" else {"reference": None}),
            )
"""


@pytest.mark.thorough
def test_a_tolerance_and_a_missing_reference_are_named_everywhere(tmp_path):
    project = Project(tmp_path, BENCHMARKS)
    project.commit(DOUBLE)
    project.commit(DOUBLE.replace("x + x", "(x + x).clone()"))
    reports = {
        "bench": project.kernelzoo("bench", "--quick"),
        "run": project.asv("run", "main", "-b", "peak_memory"),
        "compare": project.asv("compare", "HEAD~", "HEAD", code=1),
        "check": project.kernelzoo("check", "HEAD~", "HEAD", code=1),
        "history": project.kernelzoo("history", code=1),
    }
    project.kernelzoo("site")
    reports["site"] = Site.at(project.root / "html").text()
    for name, text in reports.items():
        assert "own tolerance of 0.01" in text and "not checked" in text, f"{name}: {text}"
