"""Every language model in the installed transformers, patched, against the stock one."""

import copy

import pytest
import torch
import transformers

import kernelzoo as kz
from validation import models

from .test_patch import assert_trains_alike

# Those of Liger-Kernel 0.8.7's 53 model types that have a head of their own.
LIGERS_TYPES = """
    deepseek_v2 deepseek_v3 deepseek_v4 exaone4 falcon_h1 gemma gemma2 gemma3 gemma3_text gemma4
    gemma4_text glm4 glm4v glm4v_moe gpt_oss granite hunyuan_v1_dense hunyuan_v1_moe internvl
    llama llama4 llama4_text llava ministral mistral mixtral mllama mllama_text_model
    muse_glimmer nemotron olmo2 olmo3 paligemma phi3 qwen2 qwen2_5_vl qwen2_vl qwen3 qwen3_5
    qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe smollm3
    smolvlm
""".split()  # noqa: SIM905
EXTRA_STEPS = {"deepseek_v4": "a clamp", "falcon_h1": "multipliers"}
OPS = {
    "norm": {"rms_norm"},
    "mlp": {"gated_mlp", "gated_activation"},
    "rope": {"rope"},
    "experts": {"fused_experts"},
}
CLASSES = models.model_classes()
pytestmark = pytest.mark.filterwarnings("ignore:kernelzoo.patch skipped")


def test_at_least_45_of_ligers_types_are_held_to_full_coverage():
    assert len(set(LIGERS_TYPES) & set(CLASSES.values()) - set(EXTRA_STEPS)) >= 45


def case(name):
    return pytest.param(name, marks=[] if CLASSES[name] in LIGERS_TYPES else pytest.mark.thorough)


@pytest.mark.parametrize("name", [case(name) for name in CLASSES])
def test_matches_stock(device, name):
    of_liger = CLASSES[name] in LIGERS_TYPES
    try:
        outcome = models.compare(name, device.type if of_liger else "cpu")
    except models.Unbuildable as reason:
        assert not of_liger, reason
        pytest.skip(f"the stock model does not run with the tiny config: {reason}")
    report = outcome.report
    assert outcome.error <= models.TOLERANCE
    heads = {name for name, part in report.replaced.items() if part == "loss"}
    assert outcome.skips_logits == bool(heads - report.limited.keys())
    page = models.PAGE.read_text(encoding="utf-8")
    if f"transformers {transformers.__version__}." in page:
        assert models.row(name, outcome) in page, "run: python -m validation models"
    if of_liger:
        assert outcome.skips_logits
        assert all(outcome.ops & OPS[part] for part in {*report.replaced.values()} & OPS.keys())
        left = {
            name
            for name, module in report.model.named_modules()
            if name not in report.replaced and is_rms_norm_or_gated_mlp(module)
        }
        assert left <= report.skipped.keys()
        left -= {"model.visual.merger"}  # GLM-4V's has a gated MLP among its other steps.
        assert bool(left) == (CLASSES[name] in EXTRA_STEPS), left


def is_rms_norm_or_gated_mlp(module):
    gated = {"gate_proj", "gate_up_proj"} & {*dict(module.named_children())}
    return "RMSNorm" in type(module).__name__ or (gated and hasattr(module, "down_proj"))


def test_with_an_image(device):
    stock = models.build("Qwen2_5_VLForConditionalGeneration").to(device).train()
    vision, stock.config.image_token_id = stock.config.vision_config, 5
    tokens = torch.tensor([[7, 5, 5, 5, 5, 8, 9, 10]], device=device)
    values = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    inputs = {
        "input_ids": tokens,
        "labels": tokens,
        "mm_token_type_ids": (tokens == 5).int(),
        "pixel_values": torch.randn(16, values, device=device),
        "image_grid_thw": torch.tensor([[1, 4, 4]], device=device),
    }
    report = kz.patch(copy.deepcopy(stock))
    assert report.replaced["model.visual.blocks.0.mlp"] == "mlp"
    assert report.model(**inputs).logits is None
    assert_trains_alike(stock, report.model, inputs)
