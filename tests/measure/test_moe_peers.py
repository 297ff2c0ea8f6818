import os
import sys

import pytest
import torch

from benchmarks.bench_moe import Layer
from kernelzoo_bench.case import Draw

EXPERTS = """
import os, torch
os.environ["SET_BY_VLLM"] = "1"
torch.backends.cuda.enable_cudnn_sdp(False)
def fused_experts(*tensors, quant_config):
    return len(tensors), quant_config
"""


@pytest.fixture
def fake_vllm(tmp_path, monkeypatch):
    folder = tmp_path / "vllm/model_executor/layers/fused_moe"
    folder.mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").touch()
    (folder / "fused_moe.py").write_text(EXPERTS)
    (folder / "config.py").write_text("fp8_w8a8_moe_quant_config = dict")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
        del sys.modules[name]


def small(quantization):
    return Layer(2, 1, 2, 128, 128, "uniform", quantization)


def test_loading_vllm_leaves_later_cases_alone(fake_vllm):
    small("none").peers()["vllm"]()
    assert "SET_BY_VLLM" not in os.environ
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("quantization", "keywords"),
    [
        ("none", set()),
        ("token", {"w1_scale", "w2_scale", "per_act_token_quant"}),
        ("block", {"w1_scale", "w2_scale", "block_shape"}),
    ],
)
def test_vllm_gets_the_cases_scales(fake_vllm, quantization, keywords):
    layer = small(quantization)
    count, config = layer.peers()["vllm"]()(*layer.inputs(Draw(torch.device("cpu"))))
    assert (count, set(config or ())) == (5, keywords)


def test_vllm_is_no_peer_in_training():
    assert "vllm" not in small("none").peers(training=True)
