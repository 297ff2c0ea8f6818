"""Triton kernels for transformers."""

from . import moe, nn, optim
from .fp8.ops import fp8_ffn_gated, fp8_ffn_residual
from .fp8.quantize_ops import quantize_fp8
from .integrations.classes import unpatch
from .integrations.conversion import to_fp8
from .integrations.experts import register_experts
from .integrations.patching import patch
from .integrations.trl_head import patch_trl
from .loss.linear_ops import linear_cross_entropy
from .loss.logprob_ops import linear_logprobs
from .loss.ops import cross_entropy
from .mlp.activation_ops import geglu, swiglu
from .mlp.ops import gated_mlp
from .moe.ops import fused_moe
from .norm.ops import add_rms_norm, fused_add_rmsnorm, rms_norm
from .rotary.ops import rope
from .runtime.fast_paths import FastPathWarning
from .scaled_mm.ops import fp8_gated_mlp, fp8_linear

__version__ = "0.1.0"

__all__ = [
    "FastPathWarning",
    "add_rms_norm",
    "cross_entropy",
    "fp8_ffn_gated",
    "fp8_ffn_residual",
    "fp8_gated_mlp",
    "fp8_linear",
    "fused_add_rmsnorm",
    "fused_moe",
    "gated_mlp",
    "geglu",
    "linear_cross_entropy",
    "linear_logprobs",
    "moe",
    "nn",
    "optim",
    "patch",
    "patch_trl",
    "quantize_fp8",
    "register_experts",
    "rms_norm",
    "rope",
    "swiglu",
    "to_fp8",
    "unpatch",
]
