"""Which cases are precompiled before a commit is measured."""

from types import SimpleNamespace

import pytest

from kernelzoo_bench.asv.measuring import compiling
from kernelzoo_bench.asv.measuring.cells import Cell
from kernelzoo_bench.asv.progress import Progress
from kernelzoo_bench.measure import peer_choice

from ..made_up import measured


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Return whose kernels a run on this package precompiles."""
    jobs = []
    monkeypatch.setattr(compiling, "workers_for", lambda count: count)
    monkeypatch.setattr(compiling, "precompile_cases", lambda own, *others: jobs.extend(own))

    def compiled(package, peers="usual"):
        jobs.clear()
        monkeypatch.setenv(peer_choice.VARIABLE, peers)
        env = SimpleNamespace(name="env", package_digest=package)
        cells = [Cell({"timeout": 1}, 0, measured().case)]
        compiling.compile_missing(cells, env, tmp_path, None, [], Progress())
        return ["peers" if job.arguments[1] else "ours" for job in jobs]

    return compiled


def test_the_peers_are_compiled_once_and_ours_once_for_each_package(compiled):
    assert compiled("first") == ["ours", "peers"]
    assert compiled("second") == ["ours"]
    assert compiled("first") == []


def test_the_peers_of_a_run_with_all_serve_a_usual_run(compiled):
    compiled("first", peers="all")
    assert compiled("second") == ["ours"]


def test_a_run_without_peers_has_not_compiled_them(compiled):
    compiled("first", peers="none")
    assert compiled("second") == ["ours", "peers"]
