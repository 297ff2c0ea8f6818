"""Triton kernels for transformers."""

from . import nn
from .fp8.ops import fp8_ffn_gated, fp8_ffn_residual
from .fp8.quantize_ops import quantize_fp8
from .mlp.activation_ops import geglu, swiglu
from .mlp.ops import gated_mlp
from .norm.ops import add_rms_norm, fused_add_rmsnorm, rms_norm

__version__ = "0.1.0"

__all__ = [
    "add_rms_norm",
    "fp8_ffn_gated",
    "fp8_ffn_residual",
    "fused_add_rmsnorm",
    "gated_mlp",
    "geglu",
    "nn",
    "quantize_fp8",
    "rms_norm",
    "swiglu",
]
