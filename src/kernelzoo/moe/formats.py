"""What the parts of a mixture of experts hand to each other. An FP8 value is q * scale."""

from typing import NamedTuple

import torch
from torch import Tensor

GROUP = 128
"""The side of a block of weights, and the length of a group of activations, that share a scale."""


class Weights(NamedTuple):
    """One rank's experts."""

    w1: Tensor
    """[E, 2N, K], gate rows first unless `interleaved`."""
    w2: Tensor
    """[E, K, N]."""
    w1_scale: Tensor | None
    w2_scale: Tensor | None
    a2_scale: Tensor | None
    activation: str
    scaling: str
    """What shares an FP8 activation's scale: the "tensor", a "token" or a "group". Or empty."""
    w1_bias: Tensor | None = None
    """[E, 2N], dense and aligned."""
    w2_bias: Tensor | None = None
    """[E, K], likewise."""
    limit: float | None = None
    """The most that a gate value may be, and that an up value may be in size."""
    interleaved: bool = False
    """Whether w1's rows alternate between gate and up."""


class Gradients(NamedTuple):
    """Each is None if it was not asked for."""

    x: Tensor | None
    w1: Tensor | None
    w2: Tensor | None
    topk_weights: Tensor | None
    w1_bias: Tensor | None
    w2_bias: Tensor | None


def is_transposed(weight: Tensor) -> bool:
    return weight.stride(1) == 1 and weight.stride(2) != 1


def gradient_strides(weight: Tensor) -> tuple[int, int, int]:
    """A gradient is dense, and transposed if its weight is. Otherwise autograd would copy it."""
    _, rows, columns = weight.shape
    return (rows * columns, 1, rows) if is_transposed(weight) else (rows * columns, columns, 1)


class Tokens(NamedTuple):
    """The standard format: tokens with their routing."""

    x: Tensor
    """[M, K]."""
    scale: Tensor | None
    """If x is FP8: [], [M, 1] or [M, ceil(K / 128)]."""
    topk_weights: Tensor | None
    """[M, top_k]. None where x has been multiplied by them."""
    topk_ids: Tensor
    """[M, top_k]."""
    expert_map: Tensor | None
    dtype: torch.dtype
    """Of the results."""

    def dense(self) -> "Tokens":
        """Copy what kernels cannot walk. x needs only dense rows."""
        x, scale, weights, ids, expert_map, dtype = self
        return Tokens(
            x if x.stride(1) == 1 else x.contiguous(),
            None if scale is None else scale.contiguous(),
            None if weights is None else weights.contiguous(),
            ids.contiguous(),
            None if expert_map is None else expert_map.contiguous(),
            dtype,
        )

    def shared_by(self, experts: int) -> int:
        """Return about how many experts the slots spread over, given the number of local ones."""
        return max(1, experts, 0 if self.expert_map is None else len(self.expert_map))

    def piece(self, start: int, end: int) -> "Tokens":
        def cut(tensor: Tensor | None) -> Tensor | None:
            return tensor if tensor is None or tensor.dim() == 0 else tensor[start:end]

        x, ids = self.x[start:end], self.topk_ids[start:end]
        return Tokens(x, cut(self.scale), cut(self.topk_weights), ids, self.expert_map, self.dtype)

    def local_ids(self, experts: int) -> Tensor:
        """Return each slot's local expert as int64, or `experts` where it has none."""
        ids = self.topk_ids.long()
        if self.expert_map is not None:
            known = len(self.expert_map)
            padded = torch.nn.functional.pad(self.expert_map.long(), (0, 1), value=-1)
            ids = padded[torch.where((ids >= 0) & (ids < known), ids, known)]
        return torch.where((ids >= 0) & (ids < experts), ids, experts)


class Batches(NamedTuple):
    """The batched format: each local expert's tokens. Rows past its count hold anything."""

    x: Tensor
    """[E, max_tokens, K]."""
    scale: Tensor | None
    """If x is FP8: [], [E, max_tokens, 1] or [E, max_tokens, ceil(K / 128)]."""
    counts: Tensor
    """[E], on the device."""
    most_rows: int
    """At least the sum of the counts. The kernels look no further."""
    expected: int
    """About how many tokens an expert has. It only picks tiles."""
    dtype: torch.dtype

    def dense(self) -> "Batches":
        scale = None if self.scale is None else self.scale.contiguous()
        return self._replace(
            x=self.x.contiguous(), scale=scale, counts=self.counts.int().contiguous()
        )
