"""Optimizers that update many tensors in one kernel."""

from .adamw import AdamW
from .in_backward import AdamWInBackward

__all__ = ["AdamW", "AdamWInBackward"]
