"""The mixture of experts, and the parts that a modular one is made of."""

from .all_to_all import AllToAll, AllToAllBatched
from .experts import BatchedTritonExperts, GroupedMMExperts, TritonExperts
from .formats import Batches, Tokens, Weights
from .local import Local, LocalBatched
from .modular import ModularKernel
from .parts import Experts, PrepareFinalize, Schedule

__all__ = [
    "AllToAll",
    "AllToAllBatched",
    "BatchedTritonExperts",
    "Batches",
    "Experts",
    "GroupedMMExperts",
    "Local",
    "LocalBatched",
    "ModularKernel",
    "PrepareFinalize",
    "Schedule",
    "Tokens",
    "TritonExperts",
    "Weights",
]
