"""Optimizers that update many tensors in one kernel."""

from .adamw import AdamW

__all__ = ["AdamW"]
