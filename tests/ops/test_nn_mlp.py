import copy
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch.nn.modules import module as global_hooks
from torch.nn.utils import parametrize
from transformers import Gemma2Config, LlamaConfig
from transformers.models.gemma2.modeling_gemma2 import Gemma2MLP
from transformers.models.llama.modeling_llama import LlamaMLP

import kernelzoo as kz
from kernelzoo_bench.measure.accuracy import Oracle

from .promises import assert_same_bits

SIZES = {"hidden_size": 64, "intermediate_size": 136}
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def pair(backend, stock=LlamaMLP, config=None, ours=kz.nn.GEGLUMLP):
    torch.manual_seed(0)
    config = config or LlamaConfig(**SIZES, hidden_act="gelu_pytorch_tanh")
    theirs, mine = stock(config).to(backend.device), ours(config, device=backend.device)
    mine.load_state_dict(theirs.state_dict())
    return theirs, mine


def inputs(backend, dtype=torch.float32):
    draw = backend.draw()
    return draw.normal(4, 9, 64, dtype=dtype, std=3, grad=True), draw.normal(4, 9, 64, dtype=dtype)


def results(mlp, x, grad):
    y = mlp(x)
    trained = [parameter for parameter in mlp.parameters() if parameter.requires_grad]
    return y, *torch.autograd.grad(y, [x, *trained], grad.to(y.dtype))


def assert_alike(theirs, mine, backend):
    """In fp32, which tells tanh GELU from the exact one."""
    oracle = Oracle(lambda x, grad: results(theirs.to(x.dtype), x, grad), inputs(backend))
    oracle.judge(results(mine, *inputs(backend)))


@pytest.mark.parametrize("ours", [kz.nn.GEGLUMLP, kz.nn.SwiGLUMLP])
@pytest.mark.parametrize(
    "hidden_act",
    [
        "gelu_pytorch_tanh",
        "gelu_python_tanh",
        "gelu_new",
        "gelu_fast",
        "gelu_accurate",
        "gelu",
        "gelu_python",
        "silu",
        "swish",
    ],
)
def test_either_class_honours_hidden_act(backend, ours, hidden_act):
    config = LlamaConfig(**SIZES, hidden_act=hidden_act)
    assert_alike(*pair(backend, config=config, ours=ours), backend)


def test_gemma_2_names_the_activation_differently(backend):
    config = Gemma2Config(**SIZES, hidden_activation="gelu")
    assert_alike(*pair(backend, Gemma2MLP, config), backend)


def test_without_hidden_act_the_class_decides():
    classes = (kz.nn.GEGLUMLP, kz.nn.SwiGLUMLP)
    assert [cls(SimpleNamespace(**SIZES)).activation for cls in classes] == ["gelu_tanh", "silu"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (SimpleNamespace(**SIZES, hidden_act="relu"), "hidden_act is 'relu'; expected one of"),
        (SimpleNamespace(hidden_size=8), "without intermediate_size"),
        (SimpleNamespace(hidden_size="8", intermediate_size=8), "hidden_size is a str"),
        (SimpleNamespace(hidden_size=8, intermediate_size=-1), "intermediate_size is -1"),
        (SIZES, "config is a dict"),
    ],
)
def test_a_bad_config_is_named(config, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kz.nn.GEGLUMLP(config)


def test_plain_projections_are_fused(backend):
    mlp = pair(backend)[1].half()
    y, *_ = results(mlp, *inputs(backend, torch.float16))
    assert "GatedMlp" in y.grad_fn.name()


def test_biases(backend):
    theirs, mine = pair(backend, config=LlamaConfig(**SIZES, mlp_bias=True))
    assert len(mine.state_dict()) == 6
    assert_alike(theirs, mine, backend)


class Doubled(torch.nn.Module):
    def forward(self, weight):
        return 2 * weight


class NegatedLinear(torch.nn.Linear):
    def forward(self, x):
        return -super().forward(x)


CHANGES = {
    "bias": lambda m: setattr(m, "bias", torch.nn.Parameter(m.weight.new_ones(m.out_features))),
    "forward hook": lambda m: m.register_forward_hook(lambda m, given, y: 2 * y),
    "forward pre-hook": lambda m: m.register_forward_pre_hook(lambda m, given: 2 * given[0]),
    "backward hook": lambda m: m.register_full_backward_hook(lambda m, gx, gy: (2 * gx[0],)),
    "backward pre-hook": lambda m: m.register_full_backward_pre_hook(lambda m, gy: (2 * gy[0],)),
    "replaced forward": lambda m: setattr(m, "forward", lambda x: -x @ m.weight.T),
    "subclass": lambda m: setattr(m, "__class__", NegatedLinear),
    "parametrization": lambda m: parametrize.register_parametrization(m, "weight", Doubled()),
}


@pytest.mark.parametrize("projection", PROJECTIONS)
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.thorough("interpreter")
def test_a_changed_projection_is_called_as_a_module(backend, change, projection):
    theirs, mine = pair(backend)
    results(mine, *inputs(backend))
    for mlp in (theirs, mine):
        CHANGES[change](getattr(mlp, projection))
    assert_alike(theirs, mine, backend)


def test_projections_may_return_different_dtypes_under_autocast(backend):
    mlps = pair(backend)
    for mlp in mlps:
        mlp.up_proj.register_forward_hook(lambda module, given, y: y.float())
    with torch.autocast(backend.device.type, torch.float16):
        expected, got = (mlp(inputs(backend)[0]) for mlp in mlps)
    torch.testing.assert_close(got, expected, rtol=2**-9, atol=2**-9)


def test_global_hooks_see_the_projections(backend):
    seen, mlp = [], pair(backend)[1]
    with global_hooks.register_module_forward_hook(lambda module, *_: seen.append(module)):
        results(mlp, *inputs(backend))
    assert seen == [mlp.gate_proj, mlp.up_proj, mlp.down_proj, mlp]


@pytest.mark.parametrize("targets", [PROJECTIONS, ["up_proj"]])
def test_lora(backend, targets):
    config = LoraConfig(r=4, target_modules=list(targets), init_lora_weights=False)
    theirs, mine = (inject_adapter_in_model(copy.copy(config), mlp) for mlp in pair(backend))
    mine.load_state_dict(theirs.state_dict())
    assert_alike(theirs, mine, backend)


@pytest.mark.parametrize("change", [None, "bias", "forward hook"])
def test_compiles_whole_under_autocast(backend, change):
    mlp = pair(backend)[1]
    if change:
        CHANGES[change](mlp.up_proj)
    torch.compiler.reset()
    compiled = torch.compile(mlp, fullgraph=True, backend="aot_eager")
    # With its cache, eager autocast sums x's gradients in fp16, and compiled code does not.
    with torch.autocast(backend.device.type, torch.float16, cache_enabled=False):
        got, expected = results(compiled, *inputs(backend)), results(mlp, *inputs(backend))
    assert got[0].dtype == torch.float16
    assert_same_bits(got, expected)


def test_an_optimizer_trains_it_as_it_trains_transformers(backend):
    """The gate and up gradients are halves of one buffer, which accumulation must not mix."""
    mlps = pair(backend)
    for mlp in mlps:
        optimizer = torch.optim.SGD(mlp.parameters(), lr=0.1, foreach=True)
        for step in range(4):
            mlp(backend.draw(step).normal(7, 64, dtype=torch.float32)).square().sum().backward()
            if step % 2:
                torch.nn.utils.clip_grad_norm_(mlp.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close(*[mlp.state_dict() for mlp in mlps])
