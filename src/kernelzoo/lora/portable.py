"""The adapters' thin GEMMs in plain PyTorch, for CPU tensors and fp32.

Lists have an item for each adapter. `low` is the adapters' scaled low-rank values, side by side.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..mlp.activation_ops import gated_activation
from ..runtime.blas import as_matrix, gemm
from .dropout import dropped
from .records import Group


class Steps:
    def __init__(self, group: Group, activation: str | None) -> None:
        self._group, self._activation = group, activation

    def _low_rank(self, wides: list[Tensor], adapters: list[Tensor]) -> Tensor:
        parts = [
            pad(gemm(wide, matrix.to(wide.dtype)) * own.factor, (0, own.columns - own.rank))
            for own, wide, matrix in zip(self._group.adapters, wides, adapters, strict=True)
        ]
        return torch.cat(parts, 1)

    def forward(
        self, x: Tensor, a: list[Tensor], b: list[Tensor], keys: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Return `low`, and each `b` with its padding. A joint group has one for every layer."""
        group = self._group
        inputs = [dropped(as_matrix(x), keys, group, own) for own in group.adapters]
        low, pairs = self._low_rank(inputs, [m.T for m in a]), zip(group.adapters, b, strict=True)
        if not group.joint:
            return low, [pad(m.to(x.dtype), (0, own.columns - own.rank)) for own, m in pairs]
        packed = [x.new_zeros((width, group.columns)) for width in group.out_features]
        for own, matrix in pairs:
            packed[own.layer][:, own.first : own.first + own.rank] = matrix
        return low, packed

    def backward(
        self, grads: list[Tensor], a: list[Tensor], b: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the gradient of `low` before its scaling, and all of `a` in one matrix."""
        pairs = zip(self._group.adapters, a, strict=True)
        packed = [pad(m.to(grads[0].dtype), (0, 0, 0, own.columns - own.rank)) for own, m in pairs]
        return self._low_rank([*map(as_matrix, grads)], b), torch.cat(packed)

    def gradients(
        self, grads: list[Tensor], x: Tensor, low: Tensor, grad_low: Tensor, keys: Tensor | None
    ) -> tuple[list[Tensor], ...]:
        """Return those of `a` and of `b`. With an activation, x holds gate and up values."""
        if self._activation:
            gate, up = x.tensor_split(2, 1)
            x = gated_activation(gate, up, self._activation)
        grad_a, grad_b = [], []
        for own, grad in zip(self._group.adapters, grads, strict=True):
            ranks = slice(own.first, own.first + own.rank)
            inputs = dropped(as_matrix(x), keys, self._group, own)
            grad_a.append(gemm(grad_low[:, ranks].T, inputs).to(own.a.dtype))
            grad_b.append(gemm(as_matrix(grad).T, low[:, ranks]).to(own.b.dtype))
        return grad_a, grad_b

    def add_dropped(self, grad_x: Tensor, grad_low: Tensor, packed: Tensor, keys: Tensor) -> None:
        for own in self._group.adapters:
            ranks = slice(own.first, own.first + own.rank)
            term = dropped(gemm(grad_low[:, ranks], packed[ranks]), keys, self._group, own)
            as_matrix(grad_x).add_(term)
