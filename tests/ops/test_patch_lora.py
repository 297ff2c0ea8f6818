"""Patched models with PEFT's adapters, against stock ones."""

import copy
from contextlib import contextmanager
from unittest import mock

import peft
import pytest
import torch

import kernelzoo as kz
from kernelzoo.integrations import adapters, projections

from .promises import Passing
from .test_patch import (
    FAMILIES,
    assert_close,
    assert_trains_alike,
    batch,
    build,
    loss_and_gradients,
)

ALL = [(3, None), (1, None), (3, "silu")]
"""The fused calls of one layer: q, k and v, then o, and then the MLP."""


def config(**settings):
    usual = {"r": 3, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.LoraConfig(task_type="CAUSAL_LM", **usual | settings)


def adapted(model, **settings):
    torch.manual_seed(2)
    return peft.get_peft_model(model, config(**settings))


def pair(device, family="llama", dtype=torch.float32, **settings):
    stock = adapted(build(device, family).to(dtype), **settings)
    return stock, kz.patch(copy.deepcopy(stock))


@contextmanager
def fused_blocks():
    found = []

    def spy(owner, name, place):
        def call(*arguments):
            found.append((len(arguments[place]), arguments[place + 1]))
            return stock(*arguments)

        stock = getattr(owner, name)
        return mock.patch.object(owner, name, call)

    with spy(adapters, "linear_block", 1), spy(projections, "normed_block", 3):
        yield found


@pytest.fixture
def calls():
    with fused_blocks() as found:
        yield lambda: found


@pytest.mark.parametrize("family", FAMILIES)
def test_every_adapter_is_fused_and_trains_evaluates_and_generates_as_stock(device, family):
    (stock, report), inputs = pair(device, family), batch(device)
    patched, prompt = report.model, inputs["input_ids"][:1]
    expected = loss_and_gradients(stock, inputs)
    generated = stock.eval().generate(input_ids=prompt, max_new_tokens=3, do_sample=False)
    with mock.patch.object(peft.tuners.lora.Linear, "_check_forward_args", side_effect=KeyError):
        assert_close(loss_and_gradients(patched, inputs), expected)
        with torch.inference_mode():
            ours = patched.eval().generate(input_ids=prompt, max_new_tokens=3, do_sample=False)
    assert_close((ours, patched.state_dict()), (generated, stock.state_dict()))
    assert bool(report.limited) == (family == "phi3")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ALL),
        (
            {"use_rslora": True, "rank_pattern": {"k_proj": 20}, "alpha_pattern": {"up_proj": 1}},
            ALL,
        ),
        ({"target_modules": None}, ALL),
        ({"target_modules": ["o_proj", "up_proj"]}, ALL),
    ],
)
def test_adapters_added_after_patching(device, calls, settings, expected):
    stock, report = adapted(build(device), **settings), kz.patch(build(device))
    assert_trains_alike(stock, adapted(report.model, **settings), batch(device))
    assert (calls(), report.limited) == (expected * 2, {})


def test_a_second_derivative_raises(device):
    model = pair(device)[1].model
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    first = torch.autograd.grad(model(**batch(device)).loss, trained, create_graph=True)[0]
    with pytest.raises(RuntimeError, match="no second derivative; unpatch"):
        first.sum().backward()


def test_biases_may_train(device):
    stock, report = pair(device, "qwen2", bias="all")
    assert_trains_alike(stock, report.model, batch(device))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_dropout_again(device, calls, reentrant):
    model, results = pair(device, lora_dropout=0.3)[1].model, []
    for seed, checkpointing in ((0, False), (1, False), (0, True)):
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            model.enable_input_require_grads()
        torch.manual_seed(seed)
        results.append(loss_and_gradients(model, batch(device), use_cache=False))
    assert_close(results[0], results[2])
    assert results[0][0] != results[1][0] and calls() == ALL * 8


def test_dropout_is_off_in_eval_mode(device):
    stock, report = pair(device, lora_dropout=0.3)
    assert_trains_alike(stock.eval(), report.model.eval(), batch(device))


def test_a_recomputation_keeps_its_route(device):
    (stock, report), inputs = pair(device), batch(device)
    report.model.gradient_checkpointing_enable({"use_reentrant": False})
    loss = report.model(**inputs).loss
    with Passing():
        loss.backward()
    grads = [p.grad for p in report.model.parameters() if p.requires_grad]
    assert_close(grads, loss_and_gradients(stock, inputs)[1:])


def test_packed_sequences(device, calls):
    (stock, report), tokens = pair(device), batch(device)["input_ids"]
    positions = torch.arange(14, device=device)[None] % 7
    packed = {"input_ids": tokens.view(1, 14), "position_ids": positions, "use_cache": False}
    packed["labels"] = packed["input_ids"].where(positions > 0, -100)
    apart = loss_and_gradients(stock, {"input_ids": tokens, "labels": tokens})
    assert_close(loss_and_gradients(report.model, packed), apart)
    assert calls() == ALL * 2


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.bfloat16, True), (torch.bfloat16, False), (torch.float32, True)]
)
def test_fp32_adapters_in_half_precision_stay_within_twice_stocks_error(
    device, calls, dtype, autocast
):
    (stock, report), inputs = pair(device, dtype=dtype), batch(device, 16)
    exact = loss_and_gradients(copy.deepcopy(stock).float(), inputs)[1:]
    errors = []
    for model in (report.model, stock):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            loss = model(**inputs).loss
        grads = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
        assert {grad.dtype for grad in grads} == {torch.float32}
        errors.append(sum((a - b).norm() / b.norm() for a, b in zip(grads, exact, strict=True)))
    assert errors[0] <= 2 * errors[1] and calls() == ALL * 2


def test_several_switched_off_and_merged_adapters(device, calls):
    (stock, report), inputs = pair(device), batch(device)
    models = report.model, stock
    for model in models:
        torch.manual_seed(3)
        model.add_adapter("other", config(r=5, lora_alpha=2, target_modules=["q_proj", "up_proj"]))
        model.base_model.set_adapter(["default", "other"])
    assert_trains_alike(stock, report.model, inputs)
    assert (calls(), report.limited) == (ALL * 2, {})
    with models[0].disable_adapter(), stock.disable_adapter():
        assert_close(*(model(**inputs).loss for model in models))
    for model in models:
        model.merge_adapter()
    assert_close(*(model(**inputs).loss for model in models))
    with models[0].disable_adapter(), stock.disable_adapter():
        assert_close(*(model(**inputs).loss for model in models))


def test_a_batch_of_mixed_adapters(device):
    stock, report = pair(device)
    inputs = {"input_ids": batch(device)["input_ids"], "adapter_names": ["default", "__base__"]}
    assert_close(*(model.eval()(**inputs).logits for model in (report.model, stock)))


def double_output(model):
    for name, module in model.named_modules():
        if name.endswith("lora_A.default"):
            module.register_forward_hook(lambda module, inputs, output: 2 * output)


def second_adapter(model):
    torch.manual_seed(3)
    model.add_adapter("other", config())
    model.base_model.set_adapter(["default", "other"])


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize(
    ("settings", "change", "reason"),
    [
        ({"use_dora": True}, None, "uses DoRA"),
        ({"lora_bias": True, "init_lora_weights": True}, None, "has an adapter with a bias"),
        ({}, double_output, "has an adapter that has hooks"),
        ({"lora_dropout": 1e-9}, second_adapter, "has several active adapters with dropout"),
    ],
)
def test_other_adapters_stay_right_and_are_reported(device, calls, settings, change, reason):
    stock, report = pair(device, **settings)
    for model in (stock, report.model) if change else ():
        change(model)
    assert_trains_alike(stock, report.model, batch(device))
    assert calls() == [] and len(report.limited) == 4
    assert all(text.endswith(f"_proj {reason}") for text in report.limited.values())


def test_a_4_bit_base_stays_right_and_is_reported(device, tmp_path):
    pytest.importorskip("bitsandbytes")
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    build("cpu", hidden_size=64, intermediate_size=128, head_dim=16).save_pretrained(tmp_path)
    settings = {
        "quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    }
    stock, model = (
        adapted(
            AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device, **settings)
        ).train()
        for _ in range(2)
    )
    report = kz.patch(model)
    assert_trains_alike(stock, model, batch(device))
    assert len(report.limited) == 4
    assert all("base layer that is a bitsandbytes Linear4bit" in t for t in report.limited.values())


def test_compiles_as_one_graph_with_the_adapters_fused(device):
    torch.compiler.reset()
    (stock, report), inputs = pair(device), batch(device)
    for layer in report.model.base_model.model.model.layers:
        layer.compile(fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    assert_trains_alike(stock, report.model, inputs, use_cache=False)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        report.model(**inputs, use_cache=False)
    assert [event.name for event in profile.events()].count("kernelzoo::linear_block") == 6


def test_a_layer_keeps_neither_normed_nor_hidden_values(device):
    model, widths = pair(device)[1].model, {}

    def pack(tensor):
        if tensor.dim() < 4 and tensor.shape[:-1].numel() == 14:
            widths[tensor.data_ptr()] = tensor.shape[-1]
        return tensor

    layer = model.base_model.model.model.layers[1]
    hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
    layer.register_forward_pre_hook(lambda *_: hooks.__enter__())
    layer.register_forward_hook(lambda *_: hooks.__exit__())
    model(input_ids=batch(device)["input_ids"])
    # Both norms' inputs and the attention's output; four groups' low ranks; gate and up.
    assert sorted(widths.values()) == sorted([32, 32, 32, 48, 16, 32, 16, 96])
