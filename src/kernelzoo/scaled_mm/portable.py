"""The FP8 linear layers in plain PyTorch, for CPU tensors and for empty ones."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..mlp.portable import activation as activate
from ..moe.formats import GROUP
from ..moe.portable import dequantized, quantize
from ..runtime.layout import row_count
from .arguments import Layer, granularities


def linears(x: Tensor, layers: Sequence[Layer]) -> Tensor:
    return torch.cat([_linear(x, layer).flatten() for layer in layers])


def gated_mlp(x: Tensor, gate: Layer, up: Layer, down: Layer, activation: str) -> Tensor:
    hidden = _linear(x, gate)
    activate(hidden, _linear(x, up), hidden, name=activation)
    return _linear(hidden, down)


def weight_values(layer: Layer, dtype: torch.dtype) -> Tensor:
    (rows, columns), scale = layer.weight.shape, layer.scale.to(dtype)
    if "block" in granularities(layer):
        scale = scale.repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)[:rows, :columns]
    return layer.weight.to(dtype) * (scale[:, None] if scale.dim() == 1 else scale)


def _linear(x: Tensor, layer: Layer) -> Tensor:
    """Summed in fp64, so that a token's result does not depend on the batch around it."""
    scaling = "group" if "block" in granularities(layer) else "token"
    rows = dequantized(*quantize(x.reshape(row_count(x), x.shape[-1]), scaling, None), scaling)
    out = rows @ weight_values(layer, torch.float64).T
    out = out if layer.bias is None else out + layer.bias
    return out.to(x.dtype).view(*x.shape[:-1], len(layer.weight))
