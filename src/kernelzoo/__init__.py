"""Triton kernels for transformers."""

from . import nn
from .norm.ops import add_rms_norm, fused_add_rmsnorm, rms_norm

__version__ = "0.1.0"

__all__ = ["add_rms_norm", "fused_add_rmsnorm", "nn", "rms_norm"]
