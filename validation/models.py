"""Patch a tiny copy of each language model in transformers, and compare it with the stock one.

The tests run this, and docs/models.md is made from it.
"""

import copy
import inspect
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import torch
import transformers
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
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
    1: "n_shared_experts n_group topk_group n_groups mamba_n_groups first_k_dense_replace"
    " bos_token_id eos_token_id",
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
        for name in (
            "qwen2_vl",
            "qwen2_5_vl",
            "qwen3_vl",
            "qwen3_vl_moe",
            "glm4v",
            "glm_ocr",
            "paddleocr_vl",
            "qwen2_5_omni",
        )
    },
    "glm4v_moe_text": {"rope_parameters": _PARTIAL_MROPE},
    "mamba2": {"num_heads": 4},
    "reformer": {
        "is_decoder": True,
        "axial_pos_embds": False,
        "attn_layers": ["local"],
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    "gemma3n_text": {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.95, 0.0] * 2},
    "kimi_linear": {"linear_head_dim": 8, "linear_num_heads": 2, "num_experts_per_token": 2},
    "kolibri1_1": {"index_num_heads": 1},
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 1, "qk_head_dim": 16},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "zaya": {"num_experts_per_tok": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "xmod": {"default_language": "en_XX"},
    "mllama_text_model": {"cross_attention_layers": [1]},
}
_OPTIONAL = ("q_lora_rank", "moe_latent_size", "rotary_dim", "num_global_key_value_heads")
_MOST_WEIGHTS = 30e6
_PARTS = ("norm", "layer", "mlp", "rope", "experts")
PAGE = Path(__file__).parents[1] / "docs/models.md"
TOLERANCE = 2e-4


class Unbuildable(Exception):
    """The stock model does not train with the tiny config."""


@dataclass(frozen=True)
class Outcome:
    report: Any
    skips_logits: bool
    ops: set[str]
    """Those of ours that evaluation runs."""
    error: float
    """The largest difference from stock in the loss, a gradient or the logits of evaluation, as a
    share of that tensor's largest value."""


class _Watch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ops: set[str] = set()

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        namespace, _, name = function.name().partition("::")
        if namespace == "kernelzoo":
            self.ops.add(name)
        return function(*args, **(kwargs or {}))


def model_classes() -> dict[str, str]:
    """Return the model type of each class that predicts the next token, from text or images."""
    found: dict[str, str] = {}
    for kind in ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"):
        for name in getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES").values():
            found[name] = getattr(transformers, name).config_class.model_type
    return dict(sorted(found.items()))


def _settings(default: Any, layers: bool) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    accepted = inspect.signature(type(default)).parameters
    for name, value in vars(default).items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = type(value)(**_settings(value, layers))
        elif name in _SCALES and value is not None:
            settings[name] = _SCALES[name]
        elif name in _SIZE_OF and name in accepted and not isinstance(value, bool):
            kept = value == 0 or (value is None and name in _OPTIONAL)
            if not kept and (layers or "layer" not in name or "input" in name):
                settings[name] = _SIZE_OF[name]
    if "qk_rope_head_dim" in settings and "kv_lora_rank" in settings:
        settings.pop("head_dim", None)
    return settings | _SPECIAL.get(default.model_type, {})


def build(name: str, layers: bool = True) -> Any:
    """`layers` says whether to cut their number, which some configs' patterns do not allow."""
    kind = getattr(transformers, name)
    default = kind.config_class()
    config = type(default)(**_settings(default, layers))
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


def _stock(name: str, device: str, layers: bool) -> tuple[Any, list[Tensor]]:
    try:
        model = build(name, layers).to(device)
        expected, _ = _step(copy.deepcopy(model))
    except Exception as error:
        if layers:
            return _stock(name, device, layers=False)
        raise Unbuildable(" ".join(f"{type(error).__name__}: {error}".split())) from error
    if not all(tensor.isfinite().all() for tensor in expected):
        raise Unbuildable("its results are not finite")
    return model, expected


def compare(name: str, device: str = "cpu") -> Outcome:
    with warnings.catch_warnings(action="ignore"):
        patched, expected = _stock(name, device, layers=True)
        report = kz.patch(patched)
        found, skips_logits = _step(patched)
        with torch.no_grad(), _Watch() as watch:
            patched(input_ids=torch.full((1, 3), 7, device=device), use_cache=False)
    # Some gradients are zero but for rounding, such as that of the keys' bias.
    floor = 1e-3 * max(float(grad.abs().max()) for grad in expected[2:] if grad.numel())
    errors = [
        (ours.cpu() - theirs.cpu()).abs().max() / theirs.cpu().abs().max().clamp(min=floor)
        for ours, theirs in zip(found, expected, strict=True)
        if theirs.numel()
    ]
    return Outcome(report, skips_logits, watch.ops, float(torch.stack(errors).max()))


def row(name: str, outcome: Outcome) -> str:
    counts = Counter(outcome.report.replaced.values())
    loss = "fused" if outcome.skips_logits else "of logits" if counts["loss"] else ""
    cells = [
        name,
        *(counts[part] or "" for part in _PARTS),
        loss,
        len(outcome.report.skipped) or "",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def run() -> bool:
    rows, unbuildable, wrong = [], [], []
    for name in model_classes():
        try:
            outcome = compare(name)
        except Unbuildable:
            unbuildable.append(name)
            continue
        rows.append(row(name, outcome))
        wrong += [] if outcome.error <= TOLERANCE else [name]
    if wrong:
        print(f"These differ from stock, so {PAGE.name} was not written: {', '.join(wrong)}")
        return False
    source = Path(__file__).with_suffix(".md.jinja").read_text(encoding="utf-8")
    page = jinja2.Template(source, keep_trailing_newline=True).render(
        version=transformers.__version__, tolerance=TOLERANCE, rows=rows, unbuildable=unbuildable
    )
    PAGE.write_text(page, encoding="utf-8")
    print(f"{len(rows)} classes match stock, and {len(unbuildable)} could not be built")
    return True
