"""The mixture of experts in plain PyTorch, for CPU tensors."""

import torch
from torch import Tensor

from ..fp8 import portable as fp8
from ..fp8.arguments import FP8
from ..mlp.portable import activation
from ..runtime.sizes import ceil_div
from .formats import GROUP, Batches, Tokens, Weights


def quantize(x: Tensor, scaling: str, static: Tensor | None) -> tuple[Tensor, Tensor]:
    if static is not None:
        return fp8.quantized(x.float() / static), static
    rows, width = x.shape
    shape = {"tensor": (), "token": (rows, 1), "group": (rows, ceil_div(width, GROUP))}[scaling]
    if x.numel() == 0:
        return x.new_empty(x.shape, dtype=FP8), x.new_ones(shape, dtype=torch.float32)
    block = {"tensor": (rows, width), "token": (1, width), "group": (1, GROUP)}[scaling]
    values, scale = fp8.quantize(x[None], block)
    return values[0], scale.view(shape)


def combine(rows: Tensor, positions: Tensor, weights: Tensor | None, out: Tensor) -> None:
    total = torch.zeros_like(out, dtype=torch.float32)
    for choice, position in enumerate(positions.unbind(1)):
        routed = position >= 0
        values = rows[position[routed]].float()
        total[routed] += values if weights is None else values * weights[routed, choice, None]
    out.copy_(total)


def standard(tokens: Tokens, weights: Weights, out: Tensor) -> None:
    experts, top_k = len(weights.w1), tokens.topk_ids.shape[1]
    ids = tokens.local_ids(experts).flatten()
    counts = ids.bincount(minlength=experts + 1)[:experts].tolist()
    slots = ids.argsort(stable=True)[: sum(counts)]
    x = _values(tokens.x, tokens.scale, weights.scaling)[slots // top_k]
    positions = torch.full_like(ids, -1).index_copy_(0, slots, torch.arange(len(slots)))
    rows = _experts(x, counts, weights, tokens.dtype)
    combine(rows, positions.view(-1, top_k), tokens.topk_weights, out)


def batched(batches: Batches, weights: Weights) -> Tensor:
    used = torch.arange(batches.x.shape[1]) < batches.counts[:, None]
    x = _values(batches.x, batches.scale, weights.scaling)[used]
    result = torch.empty_like(batches.x, dtype=batches.dtype)
    result[used] = _experts(x, used.sum(1).tolist(), weights, batches.dtype)
    return result


def _values(tensor: Tensor, scale: Tensor | None, scaling: str) -> Tensor:
    if scale is None:
        return tensor
    if scaling == "group":
        scale = scale.repeat_interleave(GROUP, -1)[..., : tensor.shape[-1]]
    return tensor.double() * scale


def _gemms(x: Tensor, counts: list[int], w: Tensor, scale: Tensor | None, scaling: str) -> Tensor:
    """Summed in fp64, so that a token's result does not depend on the batch around it."""
    results = [x.new_empty((0, w.shape[1]), dtype=torch.float64)]
    for expert, rows in enumerate(x.split(counts)):
        if len(rows):
            own = None if scale is None else scale[expert]
            if own is not None and scaling == "group":
                own = own.repeat_interleave(GROUP, 0)[: w.shape[1]]
            results.append(rows.double() @ _values(w[expert], own, scaling).double().T)
    return torch.cat(results)


def _experts(x: Tensor, counts: list[int], weights: Weights, dtype: torch.dtype) -> Tensor:
    scaling = weights.scaling
    gate, up = _gemms(x, counts, weights.w1, weights.w1_scale, scaling).to(dtype).chunk(2, 1)
    hidden = gate.new_empty(gate.shape)
    activation(gate, up, hidden, name=weights.activation)
    if scaling:
        hidden = _values(*quantize(hidden, scaling, weights.a2_scale), scaling)
    return _gemms(hidden, counts, weights.w2, weights.w2_scale, scaling).to(dtype)
