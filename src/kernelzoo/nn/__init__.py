"""Thin `torch.nn` modules over the ops."""

from .mlp import GEGLUMLP, SwiGLUMLP
from .norm import RMSNorm

__all__ = ["GEGLUMLP", "RMSNorm", "SwiGLUMLP"]
