"""Thin `torch.nn` modules over the ops."""

from .fp8 import FP8FeedForward
from .mlp import GEGLUMLP, SwiGLUMLP
from .norm import RMSNorm

__all__ = ["FP8FeedForward", "GEGLUMLP", "RMSNorm", "SwiGLUMLP"]
