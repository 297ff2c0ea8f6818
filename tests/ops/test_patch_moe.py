import copy
import pickle

import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

import kernelzoo as kz

from .test_patch import assert_close, assert_trains_alike, batch, build, loss_and_gradients, our_ops

SETTINGS = {
    "mixtral": {"num_local_experts": 4},
    # Its first layer is dense.
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 16, "mlp_only_layers": [0]},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
}


@pytest.fixture(params=SETTINGS)
def stock(request, device):
    settings = SETTINGS[request.param] | {"num_experts_per_tok": 2}
    return build(device, request.param, experts_implementation="eager", **settings).eval()


@torch.no_grad()
def outputs(model, device):
    result = model(**batch(device), output_router_logits=True)
    return [result.logits, result.loss, *result.router_logits]


def test_patched_logits_match(stock, device):
    report = kz.patch(copy.deepcopy(stock))
    assert not report.skipped
    assert report.replaced["model.layers.1.mlp.experts"] == "experts"
    assert {"norm", "layer", "rope"} < set(report.replaced.values())
    layer = report.model.model.layers[1]
    layer.mlp = pickle.loads(pickle.dumps(layer.mlp))
    with torch.no_grad():
        assert "fused_experts" in our_ops(report.model, batch(device))
    assert_close(outputs(report.model, device), outputs(stock, device))
    prompt = batch(device, 1)["input_ids"]
    assert_close(*(m.generate(prompt, max_new_tokens=4) for m in (report.model, stock)))
    report.undo()
    assert not our_ops(report.model, batch(device))


@pytest.mark.parametrize("patched", [True, False], ids=["patched", "registered"])
@pytest.mark.thorough("mixtral")
def test_compiles_whole(stock, device, patched):
    model, tokens = copy.deepcopy(stock), batch(device)["input_ids"]
    if patched:
        kz.patch(model)
    else:
        model.set_experts_implementation(kz.register_experts())
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert_close(compiled(tokens, use_cache=False).logits, stock(tokens).logits)
    if patched:
        inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
        assert_trains_alike(stock.train(), compiled.train(), inputs)


def test_mixtral_trains_with_jitter_which_overwrites_the_normed_values(device):
    stock = build(device, "mixtral", num_local_experts=4, router_jitter_noise=0.1)
    results = []
    for model in (stock, kz.patch(copy.deepcopy(stock), experts=False).model):
        torch.manual_seed(1)
        results.append(loss_and_gradients(model, batch(device)))
    assert_close(*results)


@pytest.mark.parametrize("frozen", [None, "experts", "mlp"])
def test_trains_with_the_fused_head_and_the_routers_loss(stock, device, frozen):
    for name, weight in stock.train().named_parameters():
        weight.requires_grad_(frozen is None or frozen not in name)
    report = kz.patch(copy.deepcopy(stock))
    assert not report.limited
    assert {"linear_cross_entropy", "fused_experts"} <= our_ops(report.model, batch(device))
    assert_trains_alike(stock, report.model, batch(device), output_router_logits=True)
    with_router = report.model(**batch(device), output_router_logits=True)
    assert "logits" not in with_router
    assert with_router.loss > report.model(**batch(device)).loss


@pytest.mark.parametrize("reentrant", [False, True])
def test_trains_under_checkpointing(stock, device, reentrant):
    patched = kz.patch(copy.deepcopy(stock.train())).model
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_alike(stock, patched, batch(device), use_cache=False)


def test_autocast_trains_fp32_experts_in_its_own_dtype(device):
    stock = build(device, "mixtral", num_local_experts=4)
    experts = kz.patch(stock).model.model.layers[1].mlp.experts
    x, weights = torch.randn(5, 32, device=device), torch.rand(5, 2, device=device)
    ids = torch.arange(10, device=device).view(5, 2) % 4
    with torch.autocast(device.type, torch.bfloat16):
        out = experts(x, ids, weights)
    w1, w2 = experts.gate_up_proj, experts.down_proj
    expected = kz.fused_moe(x.bfloat16(), w1.bfloat16(), w2.bfloat16(), weights, ids).float()
    assert torch.equal(out, expected)
    assert torch.equal(*(torch.autograd.grad(y, w1, x)[0] for y in (out, expected)))


def test_an_activation_may_be_a_plain_function(stock, device):
    experts = stock.train().model.layers[1].mlp.experts
    experts._modules.pop("act_fn", None)
    experts.act_fn = torch.nn.functional.silu
    report = kz.patch(copy.deepcopy(stock))
    assert not report.skipped
    assert_trains_alike(stock, report.model, batch(device))


def test_the_clamp_is_the_modules_own(device):
    stock = build(device, "gpt_oss", experts_implementation="eager", **SETTINGS["gpt_oss"])
    for layer, limit in zip(stock.model.layers, (0.3, 1.1), strict=True):
        layer.mlp.experts.limit = limit
    assert_trains_alike(stock, kz.patch(copy.deepcopy(stock)).model, batch(device))
    stock.model.layers[0].mlp.experts.alpha = 1.5
    with pytest.warns(UserWarning, match="something other than SwiGLU"):
        assert [*kz.patch(stock).skipped] == ["model.layers.0.mlp.experts"]


def test_as_an_experts_implementation(stock, device, tmp_path):
    stock.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, experts_implementation=kz.register_experts()
    ).to(device)
    assert our_ops(loaded, batch(device)) == {"fused_experts"}
    assert_close(outputs(loaded, device), outputs(stock, device))


def test_transposed_weights(stock, device):
    experts = stock.model.layers[1].mlp.experts
    expected = outputs(stock, device)
    for name in ("gate_up_proj", "down_proj"):
        setattr(experts, name, torch.nn.Parameter(getattr(experts, name).mT.contiguous()))
    experts.is_transposed = not experts.is_transposed
    stock.set_experts_implementation(kz.register_experts())
    assert_close(outputs(stock, device), expected)


def test_under_accelerates_device_hook(stock, device):
    add_hook_to_module(stock.model.layers[1].mlp.experts, AlignDevicesHook(device))
    assert not kz.patch(stock).skipped
    with torch.no_grad():
        assert "fused_experts" in our_ops(stock, batch(device))


def test_quantised_experts_are_reported(stock):
    experts = stock.model.layers[1].mlp.experts
    experts.down_proj.data = experts.down_proj.data.to(torch.float8_e4m3fn)
    with pytest.warns(UserWarning, match="down_proj in torch.float8_e4m3fn.*; expected"):
        kz.patch(stock)


def test_experts_that_compute_something_else_are_refused(stock, device):
    stock.model.layers[1].mlp.experts.has_gate = False
    with pytest.warns(UserWarning, match="has_gate is False; expected True"):
        assert "model.layers.1.mlp.experts" in kz.patch(stock).skipped
    stock.set_experts_implementation(kz.register_experts())
    with pytest.raises(ValueError, match="has_gate is False; expected True, or another"):
        stock(**batch(device))
