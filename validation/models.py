"""Patch a tiny copy of each language model in transformers, and compare it with the stock one.

The tests run this, and docs/models.md is made from it.
"""

import copy
import inspect
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto

import kernelzoo as kz

_SIZES = {
    32: "hidden_size d_model n_embd embed_dim embedding_size dim emb_dim out_hidden_size"
    " embedding_dim word_embed_proj_dim lru_width projection_dim moe_latent_size",
    48: "intermediate_size ffn_dim n_inner d_ff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim"
    " intermediate_size_mlp dense_intermediate_size dff",
    24: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"
    " expert_ffn_hidden_size moe_shared_expert_intermediate_size expert_intermediate_size",
    16: "head_dim global_head_dim kv_channels v_head_dim kv_lora_rank q_lora_rank o_lora_rank"
    " index_head_dim swa_head_dim hidden_size_per_layer_input mamba_d_head mamba_head_dim",
    8: "qk_nope_head_dim qk_rope_head_dim rotary_dim linear_key_head_dim linear_value_head_dim"
    " mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size laurel_rank",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts num_hidden_layers n_layer"
    " n_layers num_layers decoder_layers mamba_n_heads mamba_num_heads index_topk",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads depth"
    " decoder_attention_heads encoder_attention_heads encoder_layers num_experts_per_tok moe_k"
    " moe_topk top_k_experts linear_num_key_heads linear_num_value_heads index_n_heads o_groups"
    " num_global_layers num_global_key_value_heads num_kv_shared_layers",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id eos_token_id",
    0: "pad_token_id",
    64: "mamba_d_ssm",
    128: "vocab_size vocab_size_per_layer_input",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
# Their defaults change nothing, and so would hide a step that was dropped.
_SCALES = {
    "logits_scaling": 4.0,
    "residual_multiplier": 0.4,
    "lm_head_multiplier": 0.5,
    "mlp_multipliers": [0.5, 0.25],
    "final_logit_softcapping": 2.0,
    "swiglu_limit": 0.5,
    "output_router_logits": True,
    "initializer_range": 0.1,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_PARTIAL_MROPE = _MROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
_SPECIAL: dict[str, dict[str, Any]] = {
    **{
        f"{name}_text": {"rope_parameters": _MROPE}
        for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "glm4v")
    },
    "glm4v_moe_text": {"rope_parameters": _PARTIAL_MROPE},
    "mllama_text_model": {"cross_attention_layers": [1]},
}
_MOST_WEIGHTS = 30e6
PARTS = ("norm", "layer", "mlp", "rope", "loss", "experts")


class Unbuildable(Exception):
    """The stock model does not train with the tiny config."""


@dataclass(frozen=True)
class Outcome:
    report: Any
    skips_logits: bool
    error: float
    """The largest difference from stock in the loss, a gradient or the logits of evaluation, as a
    share of that tensor's largest value."""


def model_classes() -> dict[str, str]:
    """Return the name of each class that predicts the next token, from text or also images."""
    return {
        **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }


def _settings(default: Any) -> dict[str, Any]:
    settings = {}
    accepted = inspect.signature(type(default)).parameters
    for name, value in vars(default).items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = type(value)(**_settings(value))
        elif name in _SCALES and value is not None:
            settings[name] = _SCALES[name]
        elif name in _SIZE_OF and name in accepted and not isinstance(value, bool):
            unset = value is None and name not in ("head_dim", "num_key_value_heads")
            settings |= {} if unset or (value == 0) else {name: _SIZE_OF[name]}
    if "qk_rope_head_dim" in settings and "kv_lora_rank" in settings:
        settings.pop("head_dim", None)
    return settings | _SPECIAL.get(default.model_type, {})


def build(model_type: str) -> Any:
    kind = getattr(transformers, model_classes()[model_type])
    default = kind.config_class()
    config = type(default)(**_settings(default))
    with torch.device("meta"):
        if sum(weight.numel() for weight in kind(config).parameters()) > _MOST_WEIGHTS:
            raise ValueError("it is still large")
    torch.manual_seed(0)
    model = kind(config).float()
    for weight in model.parameters():
        if weight.dim() == 1:  # Norms start as the identity, and biases as zero.
            weight.data += torch.randn_like(weight) / 8
    return model


def _step(model: Any) -> tuple[list[Tensor], bool]:
    tokens = torch.randint(3, 100, (2, 9), generator=torch.Generator().manual_seed(1))
    tokens = tokens.to(model.device)
    labels = tokens.where(tokens % 5 > 0, -100)
    torch.manual_seed(2)  # For dropout.
    output = model.train()(input_ids=tokens, labels=labels, use_cache=False)
    output.loss.backward()
    grads = [torch.zeros(1) if w.grad is None else w.grad for w in model.parameters()]
    with torch.no_grad():
        logits = model.eval()(input_ids=tokens, use_cache=False).logits
    return [output.loss.detach(), logits, *grads], output.logits is None


def compare(model_type: str, device: str = "cpu") -> Outcome:
    with warnings.catch_warnings(action="ignore"):
        try:
            stock = build(model_type).to(device)
            patched = copy.deepcopy(stock)
            expected, _ = _step(stock)
            if not all(tensor.isfinite().all() for tensor in expected):
                raise ValueError("its results are not finite")
        except Exception as error:
            raise Unbuildable(f"{type(error).__name__}: {error}".partition("\n")[0]) from error
        report = kz.patch(patched)
    with warnings.catch_warnings(action="error", category=kz.FastPathWarning):
        found, skips_logits = _step(patched)
    # Some gradients are zero but for rounding, such as that of the keys' bias.
    floor = 1e-3 * max(float(grad.abs().max()) for grad in expected[2:] if grad.numel())
    errors = [
        (ours.cpu() - theirs.cpu()).abs().max() / theirs.cpu().abs().max().clamp(min=floor)
        for ours, theirs in zip(found, expected, strict=True)
        if theirs.numel()
    ]
    return Outcome(report, skips_logits, float(torch.stack(errors).max()))
