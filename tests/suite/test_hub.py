import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import torch

from benchmarks import bench_mlp, bench_norm
from kernelzoo_bench.case import Draw, Unavailable
from kernelzoo_bench.cli.main import main
from kernelzoo_bench.measure.accuracy import Oracle
from kernelzoo_bench.suite.hub import peer_name, with_hub_peers

SMALL_MLP = ["-b", r"\.GEGLUMLP\(", "-p", "tokens=3", "-p", "hidden=64", "-p", "intermediate=72"]
# As later versions of kernels-community/liger-kernels offer it: for `kernelize` alone.
CONSTRUCTOR_FREE = """
class LigerGEGLUMLP(torch.nn.Module):
    def forward(self, x):
        gate = torch.nn.functional.gelu(self.gate_proj(x), approximate="tanh")
        return self.down_proj(gate * self.up_proj(x))
"""


def build(folder, edited="__init__.py", addition=""):
    """Each gets its own id. A process imports an id once, for the interpreter or not."""
    assert main(["build", str(folder)]) == 0
    for variant in (folder / "build").iterdir():
        with (variant / edited).open("a") as file:
            file.write(addition)
        metadata = json.loads((variant / "metadata.json").read_text())
        metadata["id"] += f"_{uuid.uuid4().hex}"
        del metadata["digest"]
        (variant / "metadata.json").write_text(json.dumps(metadata))
    return str(folder)


def bench(*arguments, **environ):
    return subprocess.run(
        [Path(sys.executable).with_name("kernelzoo"), "bench", "--quick", *SMALL_MLP, *arguments],
        env=os.environ | {"HF_HUB_OFFLINE": "1"} | environ,
        capture_output=True,
        text=True,
    )


@pytest.mark.thorough
def test_bench_measures_a_build_by_its_repository_name(tmp_path):
    redirect = f"someone/kernelzoo={build(tmp_path)}"
    done = bench("--build", "someone/kernelzoo@1", "--format", "json", LOCAL_KERNELS=redirect)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["conditions"]["versions"]["build"].startswith("kernelzoo_")


def test_it_is_the_build_that_runs_and_not_the_source(tmp_path):
    folder = build(tmp_path, "__init__.py", "gated_mlp = lambda x, *weights, activation: x\n")
    done = bench("--build", folder)
    assert (done.returncode, "Wrong: output 0" in done.stdout) == (1, True)


def test_a_build_that_does_not_load_is_named(tmp_path):
    done = bench("--build", str(tmp_path))
    assert (done.returncode, f"could not load {tmp_path}" in done.stderr) == (2, True)


def test_a_source_that_is_neither_folder_nor_repository(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--hub-peer", "./missing/folder"])
    assert "is not a folder; expected one, or OWNER/NAME" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("suite", "sizes", "addition"),
    [
        (bench_mlp.GEGLUMLPTraining, (3, 64, 72), ""),
        (bench_mlp.GEGLUMLPTraining, (3, 64, 72), CONSTRUCTOR_FREE),
        (bench_mlp.SwiGLUMLP, (3, 64, 72), ""),
        (bench_norm.RMSNormTraining, (3, 64), ""),
    ],
    ids=["config-built", "constructor-free", "swiglu", "norm"],
)
def test_a_hub_layer_computes_the_case(tmp_path, suite, sizes, addition, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    folder = build(tmp_path, "integrations/layers.py", addition)
    case = with_hub_peers(suite().case(*sizes, "float16"), [folder])
    inputs = case.inputs(Draw(torch.device("cuda" if torch.cuda.is_available() else "cpu")))
    peer = case.runner(case.peers[peer_name(folder)]())
    assert Oracle(case.runner(case.reference), inputs).judge(peer(*inputs)) > 0


def test_a_case_may_have_no_use_for_a_hub_peer():
    case = with_hub_peers(bench_norm.FusedAddRMSNorm().case(1, 8, "float16"), ["someone/kernel"])
    with pytest.raises(Unavailable, match="declares no hub_peer"):
        case.peers["hub:someone/kernel"]()


@pytest.mark.gpu
def test_bench_times_a_hub_peer_and_names_one_out_of_reach(tmp_path):
    peers = ["--hub-peer", "someone/here", "--hub-peer", "someone/away"]
    done = bench(*peers, "--format", "json", LOCAL_KERNELS=f"someone/here={build(tmp_path)}")
    assert done.returncode == 0, done.stderr
    (case,) = json.loads(done.stdout)["cases"]
    assert "hub:someone/here" in case["timings"]
    assert "could not load someone/away" in case["absent_peers"]["hub:someone/away"]
