"""`kernelzoo_bench.bench`, and its pytest fixture."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from kernelzoo_bench import Case, bench
from kernelzoo_bench.measure.accuracy import WrongResult

DOUBLE = Case(
    inputs=lambda draw: [draw.normal(1024, dtype=torch.float32)],
    ours=lambda x: x + x,
    reference=lambda x: x * 2,
)
USERS_TESTS = """
import sys

def test_a_project_that_does_not_use_it():
    assert "torch" not in sys.modules

def test_right(kernelzoo_bench):
    assert kernelzoo_bench(case(2), rounds=1).seconds > 0

def test_wrong(kernelzoo_bench):
    kernelzoo_bench(case(3), rounds=1)

def case(factor):
    from kernelzoo_bench import Case
    return Case(
        inputs=lambda draw: [draw.normal(64)], ours=lambda x: x * factor, reference=lambda x: x + x
    )
"""


def test_a_result_prints_and_converts_to_rows():
    peers = {"<absent>": lambda: __import__("no_such_module")}
    result = bench(replace(DOUBLE, peers=peers, bytes_moved=8192), "double", rounds=2)
    ours, eager = result.rows()
    assert (ours["implementation"], eager["implementation"]) == ("ours", "eager")
    assert (ours["seconds"], ours["times_ours"], ours["peak_bytes"]) == (result.seconds, 1, 4096)
    assert ours["bytes_per_second"] == 8192 / result.seconds
    for text in ("double", "GB/s", "4.00 KiB", "Peer <absent> skipped"):
        assert text in repr(result)
    assert "&lt;absent&gt;" in result._repr_html_()


def test_it_leaves_the_users_process_as_it_was():
    def state():
        stream = torch.cuda.is_available() and torch.cuda.current_stream()
        return torch.get_num_threads(), torch.get_rng_state().tolist(), stream

    torch.set_num_threads(2)
    try:
        before = state()
        assert "GB/s" not in repr(bench(DOUBLE, rounds=1))
        assert state() == before
    finally:
        torch.set_num_threads(1)


def test_an_unchecked_result_shows_no_error():
    result = bench(replace(DOUBLE, reference=None), rounds=1)
    assert [row["error"] for row in result.rows()] == [None]
    assert "not checked" in repr(result)


def test_a_wrong_result_and_bad_arguments_are_named():
    with pytest.raises(WrongResult, match="triple: output 0 has a relative L2 error"):
        bench(replace(DOUBLE, ours=lambda x: x * 3), "triple")
    with pytest.raises(TypeError, match="expected Case"):
        bench(lambda: None)
    with pytest.raises(ValueError, match="rounds is 0"):
        bench(DOUBLE, rounds=0)


def test_the_fixture_reports_fails_a_wrong_kernel_and_costs_other_tests_nothing(tmp_path):
    (tmp_path / "test_user.py").write_text(USERS_TESTS)
    # By name, since an editable install may be older than the entry point.
    command = [sys.executable, "-m", "pytest", "-p", "kernelzoo_bench.scripting.pytest_plugin"]
    environ = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environ, capture_output=True, text=True)
    output = done.stdout
    assert "1 failed, 2 passed" in output and "FAILED test_user.py::test_wrong" in output
    summary = output.partition("= kernelzoo =")[2]
    assert "test_user.py::test_right" in summary and "eager" in summary
