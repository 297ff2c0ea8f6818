"""Thin `torch.nn` modules over the ops."""

from .fp8 import FP8FeedForward
from .loss import CrossEntropyLoss, LinearCrossEntropyLoss
from .mlp import GEGLUMLP, SwiGLUMLP
from .norm import RMSNorm

__all__ = [
    "CrossEntropyLoss",
    "FP8FeedForward",
    "GEGLUMLP",
    "LinearCrossEntropyLoss",
    "RMSNorm",
    "SwiGLUMLP",
]
