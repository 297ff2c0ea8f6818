"""Triton kernels for transformers."""

from . import nn
from .mlp.activation_ops import geglu, swiglu
from .mlp.ops import gated_mlp
from .norm.ops import add_rms_norm, fused_add_rmsnorm, rms_norm

__version__ = "0.1.0"

__all__ = ["add_rms_norm", "fused_add_rmsnorm", "gated_mlp", "geglu", "nn", "rms_norm", "swiglu"]
