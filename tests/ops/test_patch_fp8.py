"""`patch` on FP8 checkpoints, as transformers and compressed-tensors load them."""

import copy
import io
from unittest import mock

import peft
import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from transformers.integrations.compressed_tensors import CompressedTensorsFP8Linear
from transformers.integrations.finegrained_fp8 import FP8GroupedLinear
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer

import kernelzoo as kz
from benchmarks.references import fp8 as fp8_reference

from .fp8_layers import UE8M0
from .fp8_models import (
    EXPERTS,
    assert_alike,
    checked_logits,
    converted,
    load,
    logits,
    ops_of,
    plain,
    stock_on_the_reference,
    unpatched,
)
from .moe_layers import error
from .promises import assert_same_bits
from .test_patch import batch

FUSED = {"fp8_qkv", "fp8_linear", "fp8_gated_mlp"}


def stock_logits(model, device, rows=2):
    other = unpatched(model)
    other.config._experts_implementation = "eager"
    with stock_on_the_reference():
        return logits(other, device, rows)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", FUSED),
        ("qwen2", FUSED),  # With biases.
        ("gemma3_text", FUSED),
        ("phi3", {"fp8_linear", "fp8_gated_mlp"}),  # With joined layers.
        *[(family, {"fp8_qkv", "fp8_linear", "fused_experts"}) for family in EXPERTS],
    ],
)
def test_a_fine_grained_model_computes_what_its_own_modules_do(device, family, expected):
    report = kz.patch(unpatched(converted(device, family)))
    assert (report.skipped, report.limited) == ({}, {})
    assert report.replaced["model.layers.1.self_attn.o_proj"] == "fp8"
    assert ops_of(report.model, device) == expected
    assert ops_of(report.model, device, rows=10) == expected - {"fp8_qkv"}
    for rows in (2, 10):
        got = checked_logits(report.model, device, rows)
        assert_alike(got, stock_logits(report.model, device, rows))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_the_joined_launch_takes_the_place_of_three(device, mode):
    model, target = converted(device), "kernelzoo.integrations.fp8_linears.fp8_linear"
    with mock.patch(target, wraps=kz.fp8_linear) as single, mode():
        model(batch(device)["input_ids"])
    assert single.call_count == 2  # The output layers.


@pytest.mark.parametrize("kind", ["bf16", "ue8m0", "tensor"])
def test_other_fine_grained_scales(device, kind):
    model = unpatched(converted(device, "llama" if kind == "tensor" else "mixtral"))
    for module in model.modules():
        for name, scale in module.named_parameters(recurse=False):
            if name.endswith("scale_inv") and kind == "tensor":
                scale.data, module.block_size = scale.mean(), None
            elif name.endswith("scale_inv"):
                scale.data = scale.to(torch.bfloat16 if kind == "bf16" else UE8M0)
    assert not kz.patch(model).skipped
    assert_alike(checked_logits(model, device), stock_logits(model, device))


def test_fp8_experts_as_an_experts_implementation(device):
    model = converted(device, "qwen3_moe")
    expected = logits(model, device)
    kz.patch(model, experts=False)
    model.set_experts_implementation(kz.register_experts())
    assert "fused_experts" in ops_of(model, device)
    assert_same_bits(logits(model, device), expected)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"activation_scheme": "static"}, "static scales; expected dynamic"),
        ({"block_size": (1, 32)}, r"blocks are [1, 32]; expected [128, 128]"),
        ({"block_size": None}, "expected"),
    ],
)
def test_what_our_kernels_do_not_compute_is_reported(device, change, reason):
    model = unpatched(converted(device, "mixtral"))
    names = ["model.layers.0.self_attn.k_proj", "model.layers.1.mlp.experts"]
    for name in names:
        vars(model.get_submodule(name)).update(change)
    with pytest.warns(UserWarning, match="kernelzoo.patch skipped"):
        skipped = kz.patch(model).skipped
    assert [*skipped] == names
    assert all(reason in own for own in skipped.values())


def test_another_kind_of_fp8_layer_is_reported(device):
    model = unpatched(converted(device))
    model.model.layers[0].self_attn.o_proj = FP8GroupedLinear(144, 144, 2, (128, 128))
    with pytest.warns(UserWarning, match="it is a FP8GroupedLinear; expected"):
        kz.patch(model)


def test_less_fusion_is_reported_and_right(device):
    report = kz.patch(model := converted(device, "phi3", intermediate_size=200))
    assert "run one by one" in report.limited["model.layers.0.mlp"]  # Its halves share a block.
    assert_alike(checked_logits(model, device), stock_logits(model, device))
    report, seen = kz.patch(model := converted(device)), []
    expected, layer = checked_logits(model, device), model.model.layers[1]
    for linear in (layer.mlp.up_proj, layer.self_attn.k_proj):
        linear.register_forward_hook(lambda *_: seen.append(1))
    assert [*report.limited] == ["model.layers.1.mlp"]
    assert_alike(checked_logits(model, device), expected)
    assert len(seen) == 2


def test_fp8_can_be_left_out(device):
    report = kz.patch(converted(device), fp8=False)
    assert "fp8" not in report.replaced.values()
    with stock_on_the_reference():
        assert not ops_of(report.model, device)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_gradient_is_refused_in_eval_mode_and_training_is_stock(device, family):
    report = kz.patch(model := converted(device, family))
    with pytest.raises(NotImplementedError, match=r"call model.train\(\) first"):
        model(**batch(device)).loss.backward()
    model.train().config._experts_implementation = "eager"
    assert "in training mode" in report.limited["model.layers.0.self_attn.q_proj"]
    stock = unpatched(model)
    with stock_on_the_reference():
        grads = [
            torch.autograd.grad(own(**batch(device)).loss, own.model.embed_tokens.weight)[0]
            for own in (model, stock)
        ]
    assert error(*grads) < 0.05


def test_adapters_serve_and_train_on_compressed_layers(device):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(converted(device, granularity="row"), config)
    assert ops_of(model.eval(), device) == {"fp8_linear"}
    model.train()(**batch(device)).loss.backward()
    assert all(weight.grad.any() for name, weight in model.named_parameters() if "lora" in name)


def test_copies_and_pickles_stay_patched(device):
    model = converted(device)
    expected = logits(model, device)
    torch.save(model, saved := io.BytesIO())
    for other in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(saved.getvalue()), weights_only=False),
    ):
        assert ops_of(other, device) == FUSED
        assert_same_bits(logits(other, device), expected)


@pytest.mark.parametrize(
    ("family", "granularity"), [("llama", "block"), ("llama", "row"), ("qwen3_moe", "block")]
)
@pytest.mark.thorough("row", "qwen3_moe")
def test_compiles_whole(device, family, granularity):
    model = converted(device, family, granularity)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for rows in (1, 10):
        assert_alike(logits(compiled, device, rows), logits(model, device, rows))


@pytest.mark.parametrize("granularity", ["block", "row"])
def test_generates_with_a_static_cache(device, granularity):
    """On a GPU, transformers then compiles each step and replays it as a CUDA graph."""
    model, prompt = converted(device, granularity=granularity), batch(device, 1)["input_ids"]
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    config = transformers.CompileConfig(fullgraph=True)
    config._compile_all_devices = device.type == "cpu" and granularity == "block"
    got = model.generate(prompt, cache_implementation="static", compile_config=config, **options)
    with torch.no_grad():
        expected = model(got.sequences[:, :-1]).logits[0, -6:]
    assert_alike(torch.cat(got.logits), expected)
    if device.type == "cuda":
        from torch._inductor.cudagraph_trees import get_manager

        assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
        assert any(get_manager(torch.cuda.current_device(), False).roots.values())


def compressed_checkpoint(folder, device, preset="FP8_DYNAMIC", family="llama", **settings):
    """Written by compressed-tensors itself, with scales from each weight's amax."""
    model = plain(device, family, **settings)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    )
    sizes = {"channel": "row", "tensor": "tensor", "block": (128, 128)}[scheme.weights.strategy]
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.data.copy_(
                fp8_reference.quantize_fp8(module.weight, granularity=sizes)[1]
            )
        if hasattr(module, "input_scale"):
            module.input_scale.data.fill_(0.02)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "FP8_BLOCK"])
def test_a_compressed_tensors_checkpoint_matches_that_librarys_emulation(device, tmp_path, preset):
    folder = compressed_checkpoint(tmp_path / "first", device, preset, hidden_size=256, head_dim=32)
    expected = logits(load(folder, device), device)
    report = kz.patch(model := load(folder, device))
    assert (report.skipped, report.limited) == ({}, {})
    assert ops_of(model, device) == FUSED
    assert_alike(checked_logits(model, device), expected)
    got = logits(model, device)
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.float8_e4m3fn
    model.save_pretrained(tmp_path / "second")
    assert_same_bits(logits(kz.patch(load(tmp_path / "second", device)).model, device), got)
    assert_same_bits(logits(copy.deepcopy(model), device), got)
    assert_same_bits(logits(unpatched(model), device), expected)
    report.undo()
    assert_same_bits(logits(model, device), expected)
    with pytest.warns(UserWarning, match="decompressed it; patch before the model's first call"):
        kz.patch(model)


def test_compressed_tensors_with_optimized_inference(device, tmp_path):
    folder = compressed_checkpoint(tmp_path, device)
    config = transformers.CompressedTensorsConfig(use_optimized_inference=True)

    def as_on_a_gpu(quantizer, *_, **__):
        quantizer.use_fp8_kernel = True

    with mock.patch.object(CompressedTensorsHfQuantizer, "validate_environment", as_on_a_gpu):
        model = load(folder, device, quantization_config=config)
    assert type(model.model.layers[0].mlp.up_proj) is CompressedTensorsFP8Linear
    assert not kz.patch(model).skipped
    assert ops_of(model, device) == FUSED
    assert_alike(checked_logits(model, device), logits(load(folder, device), device))


def test_compressed_layers_under_accelerates_device_hooks(device, tmp_path):
    folder = compressed_checkpoint(tmp_path, device)
    expected, model = logits(load(folder, device), device), load(folder, device)
    add_hook_to_module(model.model.layers[0].mlp.up_proj, AlignDevicesHook(device))
    report = kz.patch(model)
    assert not report.skipped
    assert_alike(checked_logits(model, device), expected)
    report.undo()
    assert_same_bits(logits(model, device), expected)


def test_compressed_layers_stay_together_if_one_does_not_fit(device, tmp_path):
    folder = compressed_checkpoint(tmp_path, device)
    expected, model = logits(load(folder, device), device), load(folder, device)
    odd = model.model.layers[1].mlp.up_proj
    odd.quantization_scheme = odd.quantization_scheme.model_copy(update={"input_activations": None})
    with pytest.warns(UserWarning, match="together with model.layers.1.mlp.up_proj"):
        skipped = kz.patch(model).skipped
    assert len(skipped) == 14
    assert "inputs are not quantised" in skipped["model.layers.1.mlp.up_proj"]
    assert not ops_of(model, device)
    assert error(logits(model, device), expected) < 0.1


def test_static_input_scales_are_reported(device, tmp_path):
    with pytest.warns(UserWarning, match="not quantised to FP8 with a dynamic scale"):
        kz.patch(load(compressed_checkpoint(tmp_path, device, "FP8"), device))
