"""Modules that look like ones we replace, and have one step more."""

import copy
import itertools
import pickle
from importlib import import_module

import pytest
import torch
from transformers import AutoConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama as llama

import kernelzoo as kz

from .test_patch import assert_close, assert_trains_alike, batch, build

pytestmark = pytest.mark.filterwarnings("ignore:kernelzoo.patch skipped")


def normed(self, x, eps=None):
    eps = self.variance_epsilon if eps is None else eps
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def gated(self, x, on_gate=lambda t: t, on_up=lambda t: t):
    return self.down_proj(self.act_fn(on_gate(self.gate_proj(x))) * on_up(self.up_proj(x)))


def dropout(self, x):
    return torch.nn.functional.dropout(x, 0.1, self.training)


NORM, MLP = "model.norm", "model.layers.0.mlp"
LOOK_ALIKES = {
    "centred": (NORM, lambda s, x: s.weight * normed(s, x - x.mean(-1, keepdim=True))),
    "another eps": (NORM, lambda s, x: s.weight * normed(s, x, 2 * s.variance_epsilon)),
    "clamped input": (NORM, lambda s, x: s.weight * normed(s, x.clamp(-6e4, 6e4))),
    "frozen weight": (NORM, lambda s, x: s.weight.detach() * normed(s, x)),
    "norm with dropout": (NORM, lambda s, x: dropout(s, s.weight * normed(s, x))),
    "clamped gate": (MLP, lambda s, x: gated(s, x, on_gate=lambda t: t.clamp(max=1e4))),
    "up clamped from below": (MLP, lambda s, x: gated(s, x, on_up=lambda t: t.clamp(min=-1e4))),
    "capped up": (MLP, lambda s, x: gated(s, x, on_up=lambda t: 1e4 * (t / 1e4).tanh())),
    "scaled input": (MLP, lambda s, x: gated(s, x * 1.001)),
    "scaled output": (MLP, lambda s, x: gated(s, x) * 1.001),
    "gate without a gradient": (MLP, lambda s, x: gated(s, x, on_gate=torch.detach)),
    "learnt scale that is still 1": (MLP, lambda s, x: gated(s, x) * s.scale),
    "mlp with dropout": (MLP, lambda s, x: dropout(s, gated(s, x))),
    "only in evaluation": (MLP, lambda s, x: gated(s, x) * (1 if s.training else 2)),
}


def with_forward(model, path, forward):
    module = model.get_submodule(path)
    module.__class__ = type(type(module).__name__, (type(module),), {"forward": forward})
    return module


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_an_extra_step_is_refused_with_a_reason(name):
    model, (path, forward) = build("cpu"), LOOK_ALIKES[name]
    module = with_forward(model, path, forward)
    if path == MLP:
        module.scale = torch.nn.Parameter(torch.ones(()))
    report = kz.patch(model)
    assert (list(report.skipped), type(module).forward) == ([path], forward)


def test_the_same_steps_in_other_words_are_replaced(device):
    stock = build(device)
    with_forward(stock, NORM, lambda s, x: normed(s, x) * (s.weight + 1))
    with_forward(stock, MLP, lambda s, x: s.down_proj(s.gate_proj(x) * s.act_fn(s.up_proj(x))))
    report = kz.patch(copy.deepcopy(stock))
    assert not report.skipped
    assert_trains_alike(stock, report.model, batch(device))


HEADS = {
    "scaled and capped": (True, lambda z: (0.5 * z / 3).float().tanh() * 2),
    "clamped": (False, lambda z: z.clamp(max=1e3)),
    "shifted": (False, lambda z: z + z.new_ones(z.shape[-1]).cumsum(0)),
    "capped twice": (False, lambda z: torch.tanh(torch.tanh(z))),
    "changed in place": (False, lambda z: (z.mul_(2), z)[1]),
}


@pytest.mark.parametrize("name", HEADS)
def test_a_head_is_fused_only_if_it_scales_and_caps(device, name):
    fused, step = HEADS[name]

    def forward(self, input_ids, labels, attention_mask=None):
        logits = step(self.lm_head(self.model(input_ids, attention_mask).last_hidden_state))
        loss = self.loss_function(logits, labels, self.config.vocab_size)
        return llama.CausalLMOutputWithPast(loss=loss, logits=logits)

    stock = with_forward(build(device), "", forward)
    stock.lm_head.bias = torch.nn.Parameter(torch.randn(101, device=device))
    report = kz.patch(copy.deepcopy(stock))
    assert (report.model(**batch(device)).logits is None) == fused == (not report.limited)
    assert_trains_alike(stock, report.model, batch(device))


def test_a_probe_leaves_no_trace():
    model, calls = build("cpu", "phi3", resid_pdrop=0.5), []
    with_forward(model, NORM, LOOK_ALIKES["norm with dropout"][1])
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: calls.append(1))
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        report = kz.patch(model)
    assert (list(report.skipped), calls) == ([NORM], [])
    assert torch.equal(torch.get_rng_state(), state)


def test_on_the_meta_device(device):
    stock = build(device)
    with torch.device("meta"):
        report = kz.patch(LlamaForCausalLM(stock.config))
    assert report.replaced == kz.patch(copy.deepcopy(stock)).replaced
    report.model.load_state_dict(copy.deepcopy(stock).state_dict(), assign=True)
    report.model.model.rotary_emb = stock.model.rotary_emb
    assert_trains_alike(stock, report.model, batch(device))


def test_a_copy_that_no_longer_fits_runs_its_own_forward(device):
    mlp = kz.patch(build(device)).model.model.layers[0].mlp
    mlp.act_fn, x = torch.nn.ReLU(), torch.randn(3, 32, device=device)
    with pytest.warns(UserWarning, match="a copy of a LlamaMLP is not patched"):
        twin = pickle.loads(pickle.dumps(mlp))
    assert type(twin) is llama.LlamaMLP
    assert_close(mlp(x), twin(x))


@pytest.mark.parametrize(
    ("family", "settings"), [("falcon_h1", {"mlp_multipliers": [0.5, 0.25]}), ("deepseek_v4", {})]
)
def test_a_module_built_from_a_config_is_refused_too(family, settings):
    config = AutoConfig.for_model(family, hidden_size=32, intermediate_size=64, **settings)
    with pytest.raises(ValueError, match="MLP, it computes something other than .*; expected"):
        kz.nn.SwiGLUMLP(config)


def test_a_rotary_function_that_was_replaced_between_two_patches(device, monkeypatch):
    kz.patch(build(device))
    monkeypatch.setattr(llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q * cos[:, None], k))
    report = kz.patch(build(device))
    assert "pairs other values" in report.skipped["model.layers.0.self_attn"]
    assert_trains_alike(build(device), report.model, batch(device))


@pytest.mark.parametrize(
    "dtypes", [*itertools.product((torch.float32, torch.bfloat16), repeat=2)], ids=str
)
@pytest.mark.parametrize(
    "name", ["llama.LlamaRMSNorm", "olmo2.Olmo2RMSNorm", "gemma.GemmaRMSNorm", "t5.T5LayerNorm"]
)
def test_a_norm_keeps_its_own_result_dtype(device, name, dtypes):
    family, kind = name.split(".")
    stock = getattr(import_module(f"transformers.models.{family}.modeling_{family}"), kind)(16)
    x, stock = torch.randn(3, 16, device=device).to(dtypes[0]), stock.to(device, dtypes[1])
    report = kz.patch(copy.deepcopy(stock))
    assert report.replaced == {"": "norm"}
    torch.testing.assert_close(report.model(x), stock(x), rtol=2**-7, atol=0)


def test_an_attention_that_changes_its_input_in_place(device):
    def forward(self, hidden_states, **kwargs):
        return llama.LlamaAttention.forward(self, hidden_states.mul_(2), **kwargs)

    stock = build(device)
    with_forward(stock, "model.layers.0.self_attn", forward)
    assert_trains_alike(stock, kz.patch(copy.deepcopy(stock)).model, batch(device))
