"""The adapters' thin GEMMs in plain PyTorch, for CPU tensors and fp32.

`matrices` are each adapter's `a`, and then each one's `b`. `keys` holds the dropout keys, if the
group has dropout. `low` is the adapters' scaled low-rank values, side by side.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..mlp.activation_ops import gated_activation
from ..runtime.blas import as_matrix, gemm
from .dropout import dropped
from .records import Group

Backward = tuple[tuple[Tensor, Tensor], list[Tensor]]


class Steps:
    def __init__(self, group: Group, activation: str | None) -> None:
        self._group, self._activation = group, activation

    def _low_rank(self, wides: list[Tensor], adapters: list[Tensor]) -> Tensor:
        parts = [
            pad(gemm(wide, matrix.to(wide.dtype)) * own.factor, (0, own.columns - own.rank))
            for own, wide, matrix in zip(self._group.adapters, wides, adapters, strict=True)
        ]
        return torch.cat(parts, 1)

    def _split(self, matrices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return matrices[: len(matrices) // 2], matrices[len(matrices) // 2 :]

    def forward(
        self, x: Tensor, matrices: list[Tensor], keys: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Return `low`, and each `b` with its padding. A joint group has one for every layer."""
        group, (a, b) = self._group, self._split(matrices)
        inputs = [dropped(as_matrix(x), group, own, *keys) for own in group.adapters]
        low, pairs = self._low_rank(inputs, [m.T for m in a]), zip(group.adapters, b, strict=True)
        if not group.joint:
            return low, [pad(m.to(x.dtype), (0, own.columns - own.rank)) for own, m in pairs]
        packed = [x.new_zeros((width, group.columns)) for width in group.out_features]
        for own, matrix in pairs:
            packed[own.layer][:, own.first : own.first + own.rank] = matrix
        return low, packed

    def backward_frozen(self, grads: list[Tensor], matrices: list[Tensor]) -> Backward:
        """Return the gradient of `low` before its scaling beside all of `a` in one matrix."""
        a, b = self._split(matrices)
        pairs = zip(self._group.adapters, a, strict=True)
        packed = [pad(m.to(grads[0].dtype), (0, 0, 0, own.columns - own.rank)) for own, m in pairs]
        return (self._low_rank([*map(as_matrix, grads)], b), torch.cat(packed)), []

    def backward(
        self, grads: list[Tensor], matrices: list[Tensor], kept: Sequence[Tensor]
    ) -> Backward:
        """Also return the gradients of `matrices`. With an activation, x holds gate and up."""
        (x, low, *keys), (term, _) = kept, self.backward_frozen(grads, matrices)
        if self._activation:
            gate, up = x.tensor_split(2, 1)
            x = gated_activation(gate, up, self._activation)
        grad_a, grad_b = [], []
        for own, grad in zip(self._group.adapters, grads, strict=True):
            ranks = slice(own.first, own.first + own.rank)
            inputs = dropped(as_matrix(x), self._group, own, *keys)
            grad_a.append(gemm(term[0][:, ranks].T, inputs).to(own.a.dtype))
            grad_b.append(gemm(as_matrix(grad).T, low[:, ranks]).to(own.b.dtype))
        return term, grad_a + grad_b

    def add_dropped(self, grad_x: Tensor, grad_low: Tensor, packed: Tensor, keys: Tensor) -> None:
        for own in self._group.adapters:
            ranks = slice(own.first, own.first + own.rank)
            term = dropped(gemm(grad_low[:, ranks], packed[ranks]), self._group, own, keys)
            as_matrix(grad_x).add_(term)
