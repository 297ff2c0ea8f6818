"""A build, loaded by the real `kernels` library into a process that has imported kernelzoo."""

import copy
import os
import shutil
import subprocess
import sys

import kernels
import pytest
import torch
from transformers import GemmaConfig, GemmaForCausalLM, LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

import kernelzoo as kz
from kernelzoo_bench.case import Draw
from kernelzoo_bench.cli.main import main

from .promises import assert_same_bits

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TINY = {
    "hidden_size": 64,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 50,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a repository")
    assert main(["build", str(folder)]) == 0
    return folder


@pytest.fixture(scope="module")
def build(folder):
    return kernels.get_local_kernel(folder)


def test_it_has_the_public_interface_and_its_own_ops(build):
    assert set(build.__all__) == {*kz.__all__, "layers"}
    assert build.gated_mlp is not kz.gated_mlp
    draw = Draw(torch.device(DEVICE))
    shapes = [(200, 64), (136, 64), (136, 64), (64, 136)]
    tensors = [draw.normal(*shape, dtype=torch.float16, std=0.2) for shape in shapes]
    expected = kz.gated_mlp(*tensors)
    for package in (build, kz):
        targets = []

        def record(graph, inputs, targets=targets):
            targets += [str(node.target) for node in graph.graph.nodes]
            return graph

        torch.compiler.reset()
        compiled = torch.compile(package.gated_mlp, backend=record, fullgraph=True)
        assert_same_bits((package.gated_mlp(*tensors), compiled(*tensors)), (expected, expected))
        assert f"{package.__name__}.gated_mlp.default" in targets


def test_a_copy_of_a_loaded_build_loads_too(folder, build, tmp_path):
    again = kernels.get_local_kernel(shutil.copytree(folder, tmp_path / "copy"))
    gate = torch.ones(2, 8, device=DEVICE)
    for package in (again, build):
        assert_same_bits(package.swiglu(gate, gate), kz.swiglu(gate, gate))


@pytest.mark.thorough
def test_a_script_for_liger_changes_only_the_repository(folder):
    script = f"""if True:
        import sys, torch
        from kernels import get_kernel
        sys.modules["kernelzoo"] = None  # A user of the build need not have it.

        class Config:
            hidden_size, intermediate_size, hidden_act = 64, 136, "gelu_pytorch_tanh"

        layers = get_kernel("someone/kernelzoo", version=1).layers
        mlp = layers.LigerGEGLUMLP(Config()).to({DEVICE!r}, dtype=torch.bfloat16).eval()
        x = torch.randn(4, 128, 64, device={DEVICE!r}, dtype=torch.bfloat16)
        with torch.no_grad():
            gate = torch.nn.functional.gelu(mlp.gate_proj(x), approximate="tanh")
            expected = mlp.down_proj(gate * mlp.up_proj(x))
            for run in (mlp, torch.compile(mlp, fullgraph=True)):
                torch.testing.assert_close(run(x), expected, rtol=2**-6, atol=2**-8)
    """
    environ = {"LOCAL_KERNELS": f"someone/kernelzoo={folder}", "TRITON_INTERPRET": "0"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environ, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def kernelized(model, folder, layers, mode, monkeypatch):
    """`layers` maps the model's classes to the build's layers."""
    mapping = {}
    for cls, layer in layers.items():
        monkeypatch.setattr(cls, "kernel_layer_name", layer, raising=False)
        mapping[layer] = {DEVICE: kernels.LocalLayerRepository(folder, layer_name=layer)}
    # transformers marks other layers too, such as activations, and these tests do not map them.
    for cls in {type(module) for module in model.modules()} - set(layers):
        if hasattr(cls, "kernel_layer_name"):
            monkeypatch.delattr(cls, "kernel_layer_name")
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        for module in model.modules():
            if type(module) in layers:
                kernels.kernelize(module, mode=mode, device=DEVICE, use_fallback=False)
    return model


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("model_class", "config", "norm_layer"),
    [
        (LlamaForCausalLM, LlamaConfig(**TINY), "RMSNorm"),
        (GemmaForCausalLM, GemmaConfig(**TINY), "GemmaRMSNorm"),
    ],
    ids=["llama", "gemma"],
)
def test_kernelize(folder, build, model_class, config, norm_layer, compiled, monkeypatch):
    torch.manual_seed(0)
    stock = model_class(config).to(DEVICE)
    model = copy.deepcopy(stock)
    mlp, norm = model.model.layers[0].mlp, model.model.norm
    layers = {type(mlp): "GatedMLP", type(norm): norm_layer}
    kernelized(
        model, folder, layers, kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE, monkeypatch
    )
    for module in (mlp, norm):
        assert module.forward.__module__.startswith(build.__name__)
    if compiled:
        torch.compiler.reset()
        model.compile(fullgraph=True, backend="aot_eager")
    tokens = torch.arange(14, device=DEVICE).view(2, 7)
    results = []
    for each in (model, stock):
        logits = each(tokens, use_cache=False).logits
        results.append((logits, torch.autograd.grad(logits.square().mean(), [*each.parameters()])))
    torch.testing.assert_close(*results)


def test_kernelize_refuses_another_activation(folder, monkeypatch):
    mlp = LlamaMLP(LlamaConfig(**TINY, hidden_act="relu")).to(DEVICE)
    kernelized(mlp, folder, {LlamaMLP: "GatedMLP"}, kernels.Mode.INFERENCE, monkeypatch)
    with pytest.raises(ValueError, match=r"LlamaMLP.act_fn is ReLU\(\); expected"):
        mlp(torch.ones(1, 64, device=DEVICE))


def test_building_again_replaces_only_an_untouched_build(tmp_path, capsys):
    (tmp_path / "README.md").write_text("mine")
    assert [main(["build", str(tmp_path)]) for _ in range(2)] == [0, 0]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["README.md", "build"]
    edited = tmp_path / "build/torch-cpu/mlp/tiles.py"
    edited.write_text("# mine")
    assert main(["build", str(tmp_path)]) == 2
    assert "has been edited" in capsys.readouterr().err
    assert edited.read_text() == "# mine"


def test_a_file_is_not_a_folder_to_build_in(tmp_path, capsys):
    (tmp_path / "file").write_text("mine")
    assert main(["build", str(tmp_path / "file")]) == 2
    assert "could not write the build" in capsys.readouterr().err
