"""The mixture of experts in plain PyTorch, for CPU tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..fp8 import portable as fp8
from ..fp8.arguments import FP8
from ..mlp.portable import activation, activation_backward
from ..runtime.sizes import ceil_div
from .formats import GROUP, Batches, Gradients, Tokens, Weights, gradient_strides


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


def _route(tokens: Tokens, experts: int) -> tuple[Tensor, list[int], Tensor]:
    """Return each row's slot, each expert's number of rows, and each slot's row."""
    ids = tokens.local_ids(experts).flatten()
    counts = ids.bincount(minlength=experts + 1)[:experts].tolist()
    slots = ids.argsort(stable=True)[: sum(counts)]
    positions = torch.full_like(ids, -1).index_copy_(0, slots, torch.arange(len(slots)))
    return slots, counts, positions.view(tokens.topk_ids.shape)


def standard(tokens: Tokens, weights: Weights, out: Tensor, projected: Tensor | None) -> None:
    slots, counts, positions = _route(tokens, len(weights.w1))
    x = dequantized(tokens.x, tokens.scale, weights.scaling)[slots // positions.shape[1]]
    rows = _experts(x, counts, weights, tokens.dtype, projected)
    combine(rows, positions, tokens.topk_weights, out)


def zeros(
    tokens: Tokens, weights: Weights, grad: Tensor, projected: Tensor, *, wanted: Sequence[bool]
) -> Gradients:
    """The gradients where no slot has an expert, on any device."""
    w1, w2 = (w.new_empty_strided(w.shape, gradient_strides(w)) for w in (weights.w1, weights.w2))
    others: list[Any] = [tokens.x, tokens.topk_weights, weights.w1_bias, weights.w2_bias]
    x, *rest = (None if t is None else t.new_empty(t.shape) for t in others)
    every: list[Any] = [x, w1, w2, *rest]
    return Gradients(*[t.zero_() if flag else None for t, flag in zip(every, wanted, strict=True)])


def backward(
    tokens: Tokens, weights: Weights, grad: Tensor, projected: Tensor, *, wanted: Sequence[bool]
) -> Gradients:
    """In fp64, from the projections as they were rounded."""
    out = zeros(tokens, weights, grad, projected, wanted=wanted)
    if 0 in (tokens.topk_ids.numel(), weights.w2.numel()):
        return out
    assert tokens.topk_weights is not None
    slots, counts, positions = _route(tokens, len(weights.w1))
    token, weight = slots // positions.shape[1], tokens.topk_weights.flatten()[slots, None].double()
    grad, projected = grad[token].double(), projected[: len(slots)]
    hidden = _hidden(projected, weights).double()
    grad_hidden = _gemms(grad, counts, weights.w2.mT, None, "")
    grad_projected = _gating_gradient(grad_hidden * weight, projected.double(), weights)
    if out.x is not None:
        combine(_gemms(grad_projected, counts, weights.w1.mT, None, ""), positions, None, out.x)
    if out.topk_weights is not None:
        terms = (grad_hidden * hidden).sum(1) + (grad * _biases(weights.w2_bias, counts)).sum(1)
        out.topk_weights.view(-1)[slots] = terms.to(out.topk_weights.dtype)
    for matrix, bias, lefts, rights in [
        (out.w1, out.w1_bias, grad_projected, tokens.x[token].double()),
        (out.w2, out.w2_bias, grad * weight, hidden),
    ]:
        pairs = zip(lefts.split(counts), rights.split(counts), strict=True)
        for expert, (left, right) in enumerate(pairs):
            if matrix is not None:
                matrix[expert] = left.T @ right
            if bias is not None:
                bias[expert] = left.sum(0)
    return out


def batched(batches: Batches, weights: Weights) -> Tensor:
    used = torch.arange(batches.x.shape[1]) < batches.counts[:, None]
    x = dequantized(batches.x, batches.scale, weights.scaling)[used]
    result = torch.empty_like(batches.x, dtype=batches.dtype)
    result[used] = _experts(x, used.sum(1).tolist(), weights, batches.dtype)
    return result


def dequantized(tensor: Tensor, scale: Tensor | None, scaling: str) -> Tensor:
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
            results.append(rows.double() @ dequantized(w[expert], own, scaling).double().T)
    return torch.cat(results)


def _biases(bias: Tensor | None, counts: list[int]) -> Tensor | int:
    return 0 if bias is None else bias.repeat_interleave(torch.tensor(counts), 0)


def _gate_and_up(projected: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
    if weights.interleaved:
        return projected[:, 0::2], projected[:, 1::2]
    gate, up = projected.chunk(2, 1)
    return gate, up


def _factors(projected: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
    gate, up = _gate_and_up(projected, weights)
    if weights.limit is not None:
        gate, up = gate.clamp(max=weights.limit), up.clamp(-weights.limit, weights.limit)
    return gate, up + 1 if weights.activation == "swigluoai" else up


def _hidden(projected: Tensor, weights: Weights) -> Tensor:
    gate, up = _factors(projected, weights)
    hidden = gate.new_empty(gate.shape)
    activation(gate, up, hidden, name=weights.activation)
    return hidden


def _gating_gradient(grad: Tensor, projected: Tensor, weights: Weights) -> Tensor:
    out = torch.empty_like(projected)
    grad_gate, grad_up = _gate_and_up(out, weights)
    factors = _factors(projected, weights)
    activation_backward(grad, *factors, grad_gate, grad_up, name=weights.activation)
    if weights.limit is not None:
        gate, up = _gate_and_up(projected, weights)
        grad_gate[gate > weights.limit] = 0
        grad_up[up.abs() > weights.limit] = 0
    return out


def _experts(
    x: Tensor, counts: list[int], weights: Weights, dtype: torch.dtype, kept: Tensor | None = None
) -> Tensor:
    scaling = weights.scaling
    projected = _gemms(x, counts, weights.w1, weights.w1_scale, scaling)
    projected = (projected + _biases(weights.w1_bias, counts)).to(dtype)
    if kept is not None:
        kept[: len(projected)] = projected
    hidden = _hidden(projected, weights)
    if scaling:
        hidden = dequantized(*quantize(hidden, scaling, weights.a2_scale), scaling)
    rows = _gemms(hidden, counts, weights.w2, weights.w2_scale, scaling)
    return (rows + _biases(weights.w2_bias, counts)).to(dtype)
