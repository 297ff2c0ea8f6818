import copy
import inspect
import pickle
from contextlib import nullcontext
from unittest import mock

import peft
import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import kernelzoo as kz
from examples import fine_tune
from kernelzoo.integrations import projections

from .promises import Passing

FAMILIES = ["llama", "qwen2", "qwen3", "gemma2", "gemma3_text", "granite", "phi3"]
SIZES = {
    "vocab_size": 101,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}


def build(device, family="llama", kind=transformers.AutoModelForCausalLM, **settings):
    torch.manual_seed(0)
    capped = {"final_logit_softcapping": 2.0} if family == "gemma2" else {}
    model = kind.from_config(transformers.AutoConfig.for_model(family, **SIZES | capped | settings))
    for name, weight in model.named_parameters():
        if "norm" in name or "bias" in name:
            weight.data += torch.randn_like(weight) / 4
    return model.to(device).train()


def pair(device, family="llama", **settings):
    stock = build(device, family, **settings)
    return stock, kz.patch(copy.deepcopy(stock)).model


def batch(device, rows=2):
    tokens = torch.randint(1, 101, (rows, 7), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(7) < 7 - torch.arange(rows)[:, None] % 4
    tensors = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask, -100)}
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def loss_and_gradients(model, inputs, **more):
    model.zero_grad()
    loss = model(**inputs, **more).loss
    loss.backward()
    return [loss.detach(), *(p.grad for p in model.parameters() if p.requires_grad)]


def assert_close(first, second):
    torch.testing.assert_close(first, second, rtol=1e-4, atol=2e-5)


def assert_trains_alike(stock, patched, inputs, **more):
    assert_close(*(loss_and_gradients(model, inputs, **more) for model in (patched, stock)))


def our_ops(model, inputs):
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.add(function.name())
            return function(*args, **(kwargs or {}))

    with Watch():
        model(**inputs)
    return {name.removeprefix("kernelzoo::") for name in seen if name.startswith("kernelzoo")}


@pytest.mark.parametrize("family", FAMILIES)
def test_trains_evaluates_and_generates_as_stock(device, family):
    (stock, patched), inputs = pair(device, family), batch(device)
    everything = {"rms_norm", "add_rms_norm", "gated_mlp", "rope", "linear_cross_entropy"}
    assert (our_ops(patched, inputs), our_ops(stock, inputs)) == (everything, set())
    assert_close(patched.state_dict(), stock.state_dict())
    assert_trains_alike(stock, patched, inputs)
    assert patched(**inputs).logits is None
    ours, theirs = (model.eval()(**inputs) for model in (patched, stock))
    assert_close((ours.loss, ours.logits), (theirs.loss, theirs.logits))
    prompt = inputs["input_ids"][:1]
    assert_close(*(m.generate(prompt, max_new_tokens=4, do_sample=False) for m in (patched, stock)))


@pytest.mark.parametrize(
    ("part", "ops", "count"),
    [
        ("norm", {"rms_norm", "add_rms_norm"}, 7),
        ("mlp", {"gated_mlp"}, 2),
        ("rope", {"rope"}, 2),
        ("loss", {"linear_cross_entropy"}, 1),
    ],
)
def test_each_part_alone_replaces_an_earlier_choice(device, part, ops, count):
    (stock, patched), inputs = pair(device), batch(device)
    report = kz.patch(patched, **{name: name == part for name in ("norm", "mlp", "rope", "loss")})
    assert (our_ops(patched, inputs), len(report.replaced), report.skipped) == (ops, count, {})
    assert_trains_alike(stock, patched, inputs)


def test_report_and_undo(device):
    model = build(device)
    before = [(type(module), dict(vars(module))) for module in model.modules()]
    signature, text = inspect.signature(model.forward), repr(model)
    report = kz.patch(model)
    assert str(report) == "LlamaForCausalLM: replaced 1 loss, 2 layer, 2 rope, 2 mlp, 5 norm"
    assert report.replaced["model.layers.1.mlp"] == "mlp"
    assert (inspect.signature(model.forward), repr(model)) == (signature, text)
    wrapped = model.forward  # As accelerate keeps it for mixed precision.
    report.undo()
    assert [(type(module), vars(module)) for module in model.modules()] == before
    assert wrapped(**batch(device)).logits is not None


def test_undo_refuses_a_module_whose_class_has_changed_again(device):
    report = kz.patch(build(device))
    norm = report.model.model.norm
    torch.nn.utils.parametrize.register_parametrization(norm, "weight", torch.nn.Identity())
    with pytest.raises(ValueError, match="model.norm has become a Parametrized"):
        report.undo()
    assert "gated_mlp" in our_ops(report.model, batch(device))


def test_unknown_models_and_options_are_named(device):
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8)
    with pytest.warns(UserWarning, match="skipped h.0.ln_1 and 2 more: it learns weight and bias"):
        assert str(kz.patch(transformers.GPT2Model(config))).startswith(
            "GPT2Model: replaced nothing"
        )
    with pytest.raises(ValueError, match="model is a Linear with no norm, .*; expected"):
        kz.patch(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="model is a str; expected"):
        kz.patch("meta-llama/Llama-3.1-8B")
    with pytest.raises(TypeError, match="loss is a str; expected True or False"):
        kz.patch(build(device), loss="no")


def test_what_cannot_be_replaced_is_reported(device):
    stock = build(device, hidden_act="relu")
    patched = copy.deepcopy(stock)
    norm = patched.model.layers[0].post_attention_layernorm
    norm.forward = lambda x: type(norm).forward(norm, x)
    with pytest.warns(UserWarning, match="skipped model.layers.0 and 3 more: its post_att"):
        report = kz.patch(patched)
    assert "skipped model.layers.*.mlp (2): it computes something other than SiLU" in str(report)
    assert "another library" in report.skipped["model.layers.0.post_attention_layernorm"]
    assert_trains_alike(stock, patched, batch(device))


@pytest.mark.parametrize(
    "name",
    [
        "input_layernorm",
        "post_attention_layernorm",
        "self_attn.k_proj",
        "self_attn",
        "mlp.act_fn",
        "mlp.up_proj",
        "head",
    ],
)
def test_hooks_on_fused_modules_still_run(device, name):
    def double(module, inputs, output):
        return (2 * output[0], *output[1:]) if isinstance(output, tuple) else 2 * output

    report = kz.patch(build(device))
    models = build(device), report.model
    for model in models:
        path = "lm_head" if name == "head" else f"model.layers.1.{name}"
        model.get_submodule(path).register_forward_hook(double)
    assert_trains_alike(*models, batch(device))
    assert bool(report.limited) == (name != "self_attn")


@pytest.mark.parametrize(
    "name", ["input_layernorm", "self_attn", "self_attn.q_proj", "mlp", "mlp.act_fn"]
)
def test_a_child_that_is_wrapped_after_patching(device, name):
    report, path = kz.patch(build(device)), f"model.layers.1.{name}"
    report.model.set_submodule(path, checkpoint_wrapper(report.model.get_submodule(path)))
    assert_trains_alike(build(device), report.model, batch(device), use_cache=False)
    assert bool(report.limited) == (name != "mlp")


def test_accelerates_device_hooks(device):
    stock, inputs = build(device), batch(device)
    patched = copy.deepcopy(stock)
    for module in patched.modules():
        add_hook_to_module(module, AlignDevicesHook(device))
    report = kz.patch(patched)
    assert our_ops(patched, inputs) == {
        "rms_norm",
        "rope",
        "gated_activation",
        "linear_cross_entropy",
    }
    assert_trains_alike(stock, patched, inputs)
    report.undo()
    assert not our_ops(patched, inputs)


def test_the_arguments_of_forward(device):
    (stock, patched), inputs = pair(device, tie_word_embeddings=True), batch(device)
    for more in [
        {"num_items_in_batch": 40},
        {"num_items_in_batch": torch.tensor(7), "shift_labels": inputs["labels"].flip(0)},
        {"ignore_index": int(inputs["labels"][0, 3]), "labels": inputs["input_ids"]},
        {"logits_to_keep": 3, "labels": inputs["labels"][:, -3:].contiguous()},
    ]:
        assert_trains_alike(stock, patched, inputs | more)
    tokens, mask, labels = inputs.values()
    ours, theirs = (
        m(tokens, mask, labels=labels, output_hidden_states=True) for m in (patched, stock)
    )
    assert_close((ours.loss, ours.hidden_states), (theirs.loss, theirs.hidden_states))
    assert_close(patched(**inputs, return_dict=False, use_cache=False), (theirs.loss,))
    kz.patch(patched, keep_logits=True)
    assert_close(patched(**inputs).logits, theirs.logits)
    assert_trains_alike(stock, patched, inputs, num_items_in_batch=40)


def test_skip_logits(device):
    (stock, patched), inputs = pair(device, "granite", logits_scaling=3.0), batch(device)
    expected = stock.eval()(**inputs)
    output = patched.eval()(**inputs, skip_logits=True)
    assert_close((output.loss, output.logits), (expected.loss, None))
    assert "linear_cross_entropy" in our_ops(patched, inputs | {"skip_logits": True})
    assert_close(patched.train()(**inputs, skip_logits=False).logits, expected.logits)
    patched.lm_head.register_forward_hook(lambda *_: None)
    output = patched(**inputs, skip_logits=True)
    assert_close((output.loss, output.logits), (expected.loss, None))
    with pytest.raises(ValueError, match="skip_logits is True and labels is None; expected"):
        patched(inputs["input_ids"], skip_logits=True)


def fused_projections(model, inputs):
    with mock.patch.object(projections, "normed_block", wraps=projections.normed_block) as spy:
        model(**inputs)
    return sum(call.args[1] is None for call in spy.call_args_list)


def test_asking_for_hidden_states_does_not_end_a_fusion(device):
    report, inputs = kz.patch(build(device)), batch(device)
    assert fused_projections(report.model, inputs | {"output_hidden_states": True}) == 2
    assert (fused_projections(report.model, inputs), report.limited) == (2, {})


def watch_everything(model):
    return FlopCounterMode(display=False)


def hook_on(path, register="register_forward_hook"):
    return lambda model: getattr(model.get_submodule(path), register)(lambda *_: None)


@pytest.mark.parametrize("goes", [False, True], ids=["comes", "goes"])
@pytest.mark.parametrize(
    "change",
    [
        watch_everything,
        lambda model: Passing(),
        hook_on("model.layers.0.self_attn.k_proj"),
        hook_on("model.layers.0.self_attn", "register_forward_pre_hook"),
        hook_on("model.layers.0.input_layernorm"),
        hook_on("model.layers.0.post_attention_layernorm"),
        hook_on("model.layers.0.mlp.act_fn"),
        hook_on("model.layers.1.mlp.down_proj", "register_full_backward_hook"),
    ],
)
def test_a_checkpointed_layer_recomputes_by_its_first_route(device, change, goes):
    (stock, patched), inputs = pair(device), batch(device)
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    with change(patched) if goes else nullcontext():
        loss = patched(**inputs).loss
    with nullcontext() if goes else change(patched):
        loss.backward()
    assert_close([p.grad for p in patched.parameters()], loss_and_gradients(stock, inputs)[1:])


def test_torch_func_grad(device):
    (stock, patched), inputs = pair(device), batch(device)
    del inputs["attention_mask"]
    grads = torch.func.grad(lambda p: torch.func.functional_call(patched, p, (), inputs).loss)(
        {name: weight.detach() for name, weight in patched.named_parameters()}
    )
    assert_close([*grads.values()], loss_and_gradients(stock, inputs)[1:])


def test_a_loss_function_of_the_users_is_kept(device):
    models = pair(device)
    for model in models:
        model.loss_function = lambda logits, **_: logits.square().mean()
    assert_trains_alike(*models, batch(device))


def test_two_micro_batches_equal_one_batch(device):
    model, inputs = pair(device)[1], batch(device, 4)
    items = (inputs["labels"][:, 1:] != -100).sum()
    halves = [{name: t[rows] for name, t in inputs.items()} for rows in (slice(1), slice(1, 4))]
    parts = [loss_and_gradients(model, half, num_items_in_batch=items) for half in halves]
    assert_close([a + b for a, b in zip(*parts, strict=True)], loss_and_gradients(model, inputs))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, reentrant):
    stock, patched = pair(device, "gemma2")
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_alike(stock, patched, batch(device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_is_as_near_to_fp32_as_stock(device, dtype):
    stock, patched = (model.to(dtype) for model in pair(device))
    exact = loss_and_gradients(copy.deepcopy(stock).float(), batch(device))
    errors = []
    for model in (stock, patched):
        with torch.autocast(device.type, torch.bfloat16):
            model(**batch(device)).loss.backward()
        pairs = zip(model.parameters(), exact[1:], strict=True)
        errors.append(sum((p.grad - truth).square().sum() for p, truth in pairs).sqrt())
    assert errors[1] < 2 * errors[0]


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3_text", "phi3"])
def test_compiles_without_a_graph_break(device, family):
    torch.compiler.reset()
    (stock, patched), inputs = pair(device, family, num_hidden_layers=1), batch(device)
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(patched, fullgraph=True, backend=backend)
    assert_trains_alike(
        stock, compiled, inputs, use_cache=False, num_items_in_batch=torch.tensor(9)
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    "change", ["checkpointing", "lora", "lora checkpointing", "graph break", "dynamic"]
)
def test_compiles_with(device, change):
    torch.compiler.reset()
    models = pair(device, "granite", num_hidden_layers=1, logits_scaling=2.0)
    for model in models:
        if "checkpointing" in change:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if "lora" in change:
            torch.manual_seed(2)
            config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
            peft.inject_adapter_in_model(config, model)
        if change == "graph break":
            attention = model.model.layers[0].self_attn
            attention.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    # With `kernels` installed, transformers' own attention breaks a checkpointed graph.
    options = {"fullgraph": change in ("lora", "dynamic"), "dynamic": change == "dynamic"}
    compiled = torch.compile(models[1], backend="aot_eager", **options)
    assert_trains_alike(models[0], compiled, batch(device), use_cache=False)


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["up_proj", "down_proj", "lm_head"]])
def test_lora(device, patch_first, targets):
    def adapted(model):
        torch.manual_seed(2)
        settings = {"target_modules": targets, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
        settings["modules_to_save"] = ["post_attention_layernorm"]
        return peft.get_peft_model(model, peft.LoraConfig(r=2, **settings))

    stock, patched = adapted(build(device)), build(device)
    patched = adapted(kz.patch(patched).model) if patch_first else kz.patch(adapted(patched)).model
    assert_trains_alike(stock, patched, batch(device))
    assert ("linear_cross_entropy" in our_ops(patched, batch(device))) == ("lm_head" not in targets)


def test_trainer_with_gradient_accumulation(device, tmp_path):
    inputs, logs = batch("cpu", 8), []
    rows = [{name: tensor[row] for name, tensor in inputs.items()} for row in range(8)]
    for model, kind in zip(pair(device), (torch.optim.AdamW, kz.optim.AdamW), strict=True):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_steps=4,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        optimizers = (kind(model.parameters(), lr=1e-2), None)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, optimizers=optimizers)
        trainer.train()
        logs.append([[s["loss"], s["grad_norm"]] for s in trainer.state.log_history[:4]])
        logs[-1].append([trainer.evaluate(rows)["eval_loss"]])
    torch.testing.assert_close(*logs, rtol=1e-3, atol=0)


def test_saved_pickled_and_copied(device, tmp_path):
    (stock, patched), inputs = pair(device), batch(device)
    twin = copy.deepcopy(patched)
    # Not the whole model: in some releases transformers' own attention cannot be pickled.
    twin.model.norm = pickle.loads(pickle.dumps(patched.model.norm))
    assert [*map(type, twin.modules())] == [*map(type, patched.modules())]
    assert_trains_alike(stock, twin, inputs)
    patched.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    assert (type(loaded), loaded.config.architectures) == (type(stock), ["LlamaForCausalLM"])
    assert_close(loaded.state_dict(), stock.state_dict())


def test_a_model_with_another_head(device):
    stock = build(device, kind=transformers.AutoModelForSequenceClassification)
    report = kz.patch(copy.deepcopy(stock))
    assert "loss" not in report.replaced.values()
    inputs = batch(device) | {"labels": torch.tensor([0, 1], device=device)}
    assert_trains_alike(stock, report.model, inputs)


def fine_tuning_losses(model, steps, sequence, lr):
    """The text's bytes stand in for tokens, since a tokenizer would need a download."""
    tokens = torch.tensor(list(fine_tune.TEXT.encode()[: steps * 2 * sequence]))
    losses = fine_tune.compare(model, tokens.view(steps, 2, sequence), lr)
    return torch.tensor(list(losses)).T


def test_fine_tuning_follows_stock(device):
    stock, ours = fine_tuning_losses(build(device, vocab_size=256), 20, 16, lr=1e-2)
    assert stock[-1] < 0.75 * stock[0]
    torch.testing.assert_close(ours, stock, rtol=1e-3, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 1e-4), (torch.bfloat16, 1e-2)])
def test_fine_tuning_follows_stock_at_smollm2s_sizes(cuda, dtype, rtol, lora):
    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "head_dim": 64}
    sizes |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
    model = build(cuda.device, **sizes, initializer_range=0.02, tie_word_embeddings=True)
    model = fine_tune.with_lora(model.to(dtype)) if lora else model.to(dtype)
    stock, ours = fine_tuning_losses(model, 24, 1024, lr=1e-4)
    print(f"{stock[0]:.3f} to {stock[-1]:.3f}, largest difference {(ours - stock).abs().max():.1e}")
    assert stock[-1] < (0.95 if lora else 0.75) * stock[0]
    torch.testing.assert_close(ours, stock, rtol=rtol, atol=0)
