"""Thin `torch.nn` modules over the ops."""

from .norm import RMSNorm

__all__ = ["RMSNorm"]
