"""`to_fp8`: what it quantises, what it saves, and what it refuses."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import kernelzoo as kz
from benchmarks.references.fp8 import FP8
from examples import fp8_smollm2
from validation import models

from .fp8_models import converted, load, logits, ops_of, plain
from .moe_layers import error
from .promises import assert_same_bits


def in_fp8(model):
    return {name for name, weight in model.named_parameters() if weight.dtype == FP8}


@pytest.mark.parametrize(
    ("family", "granularity"),
    [(f, "block") for f in ("llama", "qwen2", "gemma3_text", "mixtral", "qwen3_moe")]
    + [("llama", "row"), ("qwen2", "row")],
)
def test_it_saves_and_loads_as_it_is(device, tmp_path, family, granularity):
    plain(device, family).bfloat16().save_pretrained(tmp_path / "bf16")
    model = load(tmp_path / "bf16", device)
    before = logits(model, device)
    report = kz.to_fp8(model, granularity=granularity)
    assert report.model is model
    assert (report.skipped, report.limited) == ({}, {})
    assert 0.01 < error(after := logits(model, device), before) < 0.2
    model.save_pretrained(tmp_path / "fp8")
    loaded = kz.patch(load(tmp_path / "fp8", device)).model
    assert in_fp8(loaded) == in_fp8(model)
    assert_same_bits(logits(loaded, device), after)


def test_the_files_have_the_layout_of_published_checkpoints(device, tmp_path):
    def saved(model):
        model.save_pretrained(tmp_path)
        config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
        tensors = load_file(tmp_path / "model.safetensors")
        return config, {name: (own.dtype, *own.shape) for name, own in tensors.items()}

    config, forms = saved(converted(device, "qwen3_moe"))
    assert (config["quant_method"], config["weight_block_size"]) == ("fp8", [128, 128])
    expert = "model.layers.1.mlp.experts.3.up_proj.weight"
    assert (forms[expert], forms[f"{expert}_scale_inv"]) == ((FP8, 256, 144), (torch.float32, 2, 2))
    assert forms["lm_head.weight"][0] == forms["model.layers.0.mlp.gate.weight"][0] == torch.float32
    config, forms = saved(converted(device, granularity="row"))
    assert (config["quant_method"], config["ignore"]) == ("compressed-tensors", ["lm_head"])
    assert (config["format"], config["quantization_status"]) == ("float-quantized", "compressed")
    up = "model.layers.1.mlp.up_proj.weight"
    assert (forms[up], forms[f"{up}_scale"]) == ((FP8, 256, 144), (torch.float32, 256, 1))


@pytest.mark.parametrize(("family", "granularity"), [("mixtral", "block"), ("llama", "row")])
def test_transformers_dequantises_it_to_the_same_weights(device, tmp_path, family, granularity):
    sizes = {"hidden_size": 256, "head_dim": 64}
    converted(device, family, granularity, **sizes).save_pretrained(tmp_path)
    kind = (
        transformers.FineGrainedFP8Config
        if granularity == "block"
        else transformers.CompressedTensorsConfig
    )
    loaded = load(tmp_path, device, quantization_config=kind(dequantize=True))
    for name, weight in plain(device, family, **sizes).named_parameters():
        assert error(loaded.get_parameter(name).to(device), weight) < 0.03


@pytest.mark.parametrize("granularity", ["block", "row"])
def test_skip_takes_names_and_their_last_parts(device, tmp_path, granularity):
    model = plain(device)
    kz.to_fp8(model, granularity=granularity, skip=["layers.0", "self_attn", "mlp.down_proj"])
    expected = {f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up")}
    model.save_pretrained(tmp_path)
    assert in_fp8(model) == in_fp8(load(tmp_path, device)) == expected
    assert ops_of(model, device) == {"fp8_linear"}


@pytest.mark.parametrize(
    ("family", "granularity", "settings", "reason"),
    [
        ("qwen3_moe", "block", {"moe_intermediate_size": 192}, "need a multiple of 128 rows"),
        ("qwen3_moe", "block", {"moe_intermediate_size": 128}, "more than 128 rows"),
        ("gpt_oss", "block", {"num_local_experts": 4}, "no bias"),
        ("mixtral", "row", {}, "only with blocks"),
    ],
)
def test_experts_that_the_format_cannot_hold_are_reported(
    device, tmp_path, family, granularity, settings, reason
):
    model = plain(device, family, **settings)
    with pytest.warns(UserWarning, match=f"did not quantise model.layers.0.mlp.experts.*{reason}"):
        report = kz.to_fp8(model, granularity=granularity)
    assert reason in report.skipped["model.layers.1.mlp.experts"]
    model.save_pretrained(tmp_path)
    assert_same_bits(logits(kz.patch(load(tmp_path, device)).model, device), logits(model, device))


def test_the_layers_inside_experts_that_stay_stay_too(device):
    """Loading would not expect their scales."""
    model = plain(device)
    model.model.layers[0].experts = torch.nn.ModuleList([torch.nn.Linear(8, 8, device=device)])
    with pytest.warns(UserWarning, match="did not quantise model.layers.0.experts: "):
        kz.to_fp8(model)
    assert len(in_fp8(model)) == 14


def test_a_layer_whose_weight_its_model_reads_stays(device):
    model = plain(device, "mamba", state_size=4)
    before = logits(model, device)
    with pytest.warns(UserWarning, match="MambaMixer reads its weight"):
        assert "backbone.layers.0.mixer.dt_proj" in kz.to_fp8(model).skipped
    assert 0 < error(logits(model, device), before) < 0.2


@pytest.mark.filterwarnings("ignore:kernelzoo")
@pytest.mark.parametrize(
    ("name", "skip"),
    [("LlavaForConditionalGeneration", ["vision_tower"]), ("Kimi_K25ForConditionalGeneration", [])],
)
def test_a_model_whose_checkpoint_has_other_names_or_layouts(device, tmp_path, name, skip):
    """Llava's layers are renamed, and the rows of Kimi's vision tower are permuted."""
    if not hasattr(transformers, name):
        pytest.skip("this release of transformers lacks the model")
    kind = transformers.AutoModelForImageTextToText
    models.build(name).save_pretrained(tmp_path / "plain")
    model = kz.to_fp8(load(tmp_path / "plain", device, kind), skip=skip).model
    model.save_pretrained(tmp_path / "fp8")
    loaded = kz.patch(load(tmp_path / "fp8", device, kind)).model
    assert in_fp8(loaded) == in_fp8(model) != set()
    assert error(logits(loaded, device), logits(model, device)) < 1e-5


def test_a_patched_model_converts_and_then_refuses_a_cast(device):
    model = kz.to_fp8(kz.patch(plain(device).train()).model).model
    assert not any(module.training for module in model.modules())
    assert_same_bits(logits(model, device), logits(converted(device), device))
    with pytest.raises(ValueError, match="quantized"):
        model.half()


def test_bad_arguments_change_nothing(device):
    model = plain(device)
    adapted = peft.get_peft_model(plain(device), peft.LoraConfig(target_modules=["q_proj"]))
    for given, options, message in [
        (model, {"granularity": "channel"}, "granularity is 'channel'; expected"),
        (model, {"skip": "lm_head"}, "skip is 'lm_head'; expected a list"),
        (model, {"skip": None}, "skip is None; expected a list"),
        (model, {"skip": ["proj"]}, "skip has 'proj'; expected the name of a module"),
        (model, {"skip": ["layers"]}, "no linear layer that can be quantised"),
        (model.model.layers[0], {}, "expected a transformers model"),
        (converted(device), {}, "quantised already"),
        (adapted.base_model.model, {}, "has adapters"),
        (plain(device).to("meta"), {}, "on meta; expected a model that is loaded"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            kz.to_fp8(given, **options)
    assert_same_bits(model.state_dict(), plain(device).state_dict())


@pytest.mark.thorough
def test_smollm2_keeps_its_perplexity(device):
    try:
        (before, _), (after, text) = fp8_smollm2.compare(device.type, "block", 1, 128, 2)
    except OSError as reason:
        pytest.skip(f"the model could not be downloaded: {reason}")
    assert after != before
    assert after < 1.1 * before
    assert text.startswith(f"{fp8_smollm2.PROMPT} ")
