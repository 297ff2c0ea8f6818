"""A build, loaded by the real `kernels` library into a process that has imported kernelzoo."""

import copy
import inspect
import os
import shutil
import subprocess
import sys
from functools import partial
from importlib import import_module

import kernels
import pytest
import torch
from transformers import AutoConfig, GemmaConfig, GemmaForCausalLM, LlamaConfig, LlamaForCausalLM
from transformers.loss.loss_utils import ForCausalLMLoss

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


def stock_module(family, name, **settings):
    config = partial(AutoConfig.for_model, family, hidden_size=64, intermediate_size=136)
    members = vars(import_module(f"transformers.models.{family}.modeling_{family}"))
    kind = next(value for key, value in members.items() if key.endswith(name))
    groups = {"group_size": 64} if "group_size" in inspect.signature(kind).parameters else {}
    module = kind(config(**settings)) if name.endswith("MLP") else kind(64, **groups)
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    return module.to(DEVICE)


@pytest.mark.parametrize(
    ("family", "name", "settings"),
    [
        ("llama", "LlamaMLP", {"hidden_act": "relu"}),
        ("falcon_h1", "FalconH1MLP", {"mlp_multipliers": [0.5, 0.25]}),
        ("deepseek_v4", "DeepseekV4MLP", {}),
        ("bitnet", "BitNetMLP", {"hidden_act": "silu"}),
        ("cohere", "CohereLayerNorm", {}),
    ],
)
def test_kernelize_refuses_a_look_alike(folder, family, name, settings, monkeypatch):
    module = stock_module(family, name, **settings)
    layers = {type(module): "LigerSwiGLUMLP" if name.endswith("MLP") else "LigerRMSNorm"}
    kernelized(module, folder, layers, kernels.Mode.INFERENCE, monkeypatch)
    with pytest.raises(ValueError, match=f"kernelzoo cannot run a {name}: it "):
        module(torch.ones(1, 64, device=DEVICE))


@pytest.mark.parametrize(
    ("family", "name", "layer"),
    [
        ("llama", "LlamaMLP", "LigerSwiGLUMLP"),
        ("llama", "LlamaMLP", "LigerTiledGEGLUMLP"),
        ("gemma", "GemmaMLP", "LigerGEGLUMLP"),
        ("phi3", "Phi3MLP", "LigerTiledSwiGLUMLP"),
        ("olmo2", "Olmo2RMSNorm", "LigerRMSNorm"),
        ("gemma", "GemmaRMSNorm", "LigerRMSNorm"),
        ("qwen3_next", "Qwen3NextRMSNorm", "RMSNormZeroCentered"),
        ("qwen3_next", "Qwen3NextRMSNormGated", "RMSNormGated"),
        ("mamba2", "RMSNormGated", "RMSNormGated"),
    ],
)
def test_a_layer_computes_what_it_replaces(folder, family, name, layer, monkeypatch):
    stock = stock_module(family, name)
    module = copy.deepcopy(stock)
    kernelized(module, folder, {type(stock): layer}, kernels.Mode.TRAINING, monkeypatch)
    inputs = torch.randn(1 + name.endswith("Gated"), 3, 64, device=DEVICE)
    assert "forward" in vars(module)
    torch.testing.assert_close(module(*inputs), stock(*inputs))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "cohere"])
def test_the_rotary_function_that_transformers_marks(folder, family, compiled):
    modeling = import_module(f"transformers.models.{family}.modeling_{family}")
    stock = getattr(modeling.apply_rotary_pos_emb, "forward", modeling.apply_rotary_pos_emb)
    function = kernels.use_kernel_forward_from_hub("rotary_pos_emb")(
        lambda q, k, cos, sin, unsqueeze_dim=1: stock(q, k, cos, sin, unsqueeze_dim)
    )
    layer = kernels.LocalLayerRepository(folder, layer_name="apply_rotary_transformers")
    with kernels.use_kernel_mapping({"rotary_pos_emb": {DEVICE: layer}}, inherit_mapping=False):
        kernels.kernelize(function, mode=kernels.Mode.TRAINING, device=DEVICE, use_fallback=False)
    heads = torch.randn(2, 2, 3, 5, 16, device=DEVICE)
    tables = torch.randn(2, 1, 5, 8 if family == "gpt_oss" else 16, device=DEVICE)
    if family == "cohere":  # It pairs neighbouring values.
        with pytest.raises(ValueError, match="pairs other values"):
            function(*heads, *tables)
        return
    torch.compiler.reset()
    run = torch.compile(
        lambda *t: function(*t), fullgraph=True, backend="aot_eager", disable=not compiled
    )
    torch.testing.assert_close(run(*heads, *tables), stock(*heads, *tables))


def test_ligers_other_names(folder, build, monkeypatch):
    head, hidden = torch.nn.Linear(8, 11).to(DEVICE), torch.randn(2, 5, 8, device=DEVICE)
    labels, logits = torch.arange(10, device=DEVICE).view(2, 5), head(hidden)
    kernelized(head, folder, {type(head): "LigerLinear"}, kernels.Mode.TRAINING, monkeypatch)
    assert_same_bits(head(hidden), logits)
    fused = {"hidden_states": hidden, "lm_head_weight": head.weight, "lm_head_bias": head.bias}
    expected = ForCausalLMLoss(3 * (logits / 3).tanh(), labels, 11, 7)
    for loss in (build.layers.LigerForCausalLMLoss, build.layers.LigerForCausalLMLossLayer()):
        found = loss(None, labels, 11, 7, **fused, hidden_size=8, final_logit_softcapping=3.0)
        torch.testing.assert_close(found, expected)
        with pytest.raises(ValueError, match="label_smoothing is given"):
            loss(logits, labels, 11, label_smoothing=0.1)
    tensors = *torch.randn(2, 1, 3, 5, 8, device=DEVICE), *torch.randn(2, 1, 5, 8, device=DEVICE)
    for rotate in (build.layers.liger_rotary_pos_emb, build.layers.liger_rotary_pos_emb_layer()):
        assert_same_bits(rotate(*tensors), kz.rope(*tensors))


def test_kernels_accepts_the_digest_until_a_file_changes(folder, tmp_path):
    rust = pytest.importorskip("kernels._rust")
    variant = shutil.copytree(folder / "build/torch-cpu", tmp_path / "variant")
    digest = rust.Metadata.read_from_file(variant / "metadata.json").digest
    digest.validate(rust.Digest.hash_variant(digest.algorithm, variant))
    (variant / "mlp/tiles.py").write_text("# mine")
    with pytest.raises(rust.DigestValidationError, match="mlp/tiles.py"):
        digest.validate(rust.Digest.hash_variant(digest.algorithm, variant))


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
