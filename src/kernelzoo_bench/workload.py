"""A workload: a job such as a training step, whose state is too large to copy or to capture."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch

from .case import Draw, Outputs, round_counts

SetUp = Callable[[Any], AbstractContextManager[Callable[[], object]]]
"""Puts one implementation into the state, yields its step, and takes it out again."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    """All implementations take turns at one state, and each step is timed by the wall clock."""

    build: Callable[[Draw], Any]
    """Makes the state."""
    build_small: Callable[[Draw], Any] | None = None
    """Makes a smaller one that runs the same kernels, so that many can precompile on one card."""
    ours: SetUp
    reference: SetUp
    peers: Mapping[str, Callable[[], SetUp]] = field(default_factory=dict)
    probe: Callable[[Any, SetUp], Outputs]
    """Returns what one step computes, and leaves the state as it was."""
    truth: Callable[[Any], Outputs]
    """The same in a wider dtype."""
    memory_bytes: int
    """The least device memory that a step needs."""
    on_request: bool = False
    """Whether runs leave it out unless `KERNELZOO_LARGE` is 1."""
    suits_a_cpu: bool = False
    bytes_moved: int
    flops: int = 0
    flops_dtype: torch.dtype = torch.bfloat16
    tokens: int = 0

    def __post_init__(self) -> None:
        round_counts(self)
