"""What the plans and kernels know of layers and their adapters.

A layer computes `x @ weight.T + bias + scale * dropout(x) @ a.T @ b.T`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    a: Tensor | None = None
    """[rank, in features], or None for a layer with no adapter."""
    b: Tensor | None = None
    """[out features, rank]."""
    scale: float = 1.0
    dropout: float = 0.0


@dataclass(frozen=True)
class Adapter:
    layer: int
    """Its layer's place in the group."""
    rank: int
    first: int
    """Its first column among the group's low-rank values."""
    columns: int
    """The rank with its padding of zeros."""
    factor: float
    """The scale, divided by the share that dropout keeps."""
    dropout: float
    mask: int
    """Which of the call's dropout masks it has."""
    a: Tensor
    b: Tensor
    """Examples on the meta device."""


@dataclass(frozen=True)
class Group:
    """Layers that share an input. Their low-rank values lie side by side in one matrix."""

    rows: int
    in_features: int
    out_features: tuple[int, ...]
    adapters: tuple[Adapter, ...]
    dtype: torch.dtype
    device: torch.device
    joint: bool
    """Whether one GEMM computes all the outputs. Each `b` is then padded to all the columns."""
    masks: int
    mask_width: int
    """These two lay out the call's dropout keys: see `dropout.py`."""

    @property
    def columns(self) -> int:
        return sum(adapter.columns for adapter in self.adapters)

    @property
    def drops(self) -> bool:
        return any(adapter.dropout for adapter in self.adapters)

    @property
    def grad_stride(self) -> int | None:
        """Joint outputs are column slices of one matrix."""
        return sum(self.out_features) if self.joint else None
