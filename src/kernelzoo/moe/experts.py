"""The experts parts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..mlp.activation_ops import geglu, swiglu
from ..runtime.layout import dense_and_aligned
from ..runtime.op_routes import records_gradient
from . import movement, routes
from .formats import Batches, Tokens, Weights
from .ops import fused_moe
from .parts import Experts


@dataclass(frozen=True)
class TritonExperts(Experts):
    """The kernels of `fused_moe`."""

    format = "standard"
    differentiable = any_gating = True

    def apply(self, activations: Tokens, weights: Weights) -> Tensor:
        if records_gradient(*activations, *weights):
            return _recorded(activations, weights)
        tokens = activations.dense()
        out = tokens.x.new_empty(tokens.x.shape, dtype=tokens.dtype)
        routes.planned(routes.standard, tokens, weights)(tokens, weights, out, None)
        return out


@dataclass(frozen=True)
class BatchedTritonExperts(Experts):
    """The same kernels on batches. Rows past an expert's count are neither read nor written."""

    format = "batched"
    differentiable = any_gating = True

    def apply(self, activations: Batches, weights: Weights) -> Tensor:
        batches = activations.dense()
        if records_gradient(batches.x, *weights):  # Each row becomes a token with one expert.
            expert, row = (
                torch.arange(size, device=batches.x.device) for size in batches.x.shape[:2]
            )
            ids = torch.where(row < batches.counts[:, None], expert[:, None], -1)[..., None]
            return _recorded(Tokens(batches.x, None, None, ids, None, batches.dtype), weights)
        return routes.planned(routes.batched, batches, weights)(batches, weights)


@dataclass(frozen=True)
class GroupedMMExperts(Experts):
    """A sort and `torch._grouped_mm`. It takes no FP8, and waits for a GPU unless in bf16."""

    format = "standard"
    differentiable = True

    def check(self, weights: Weights) -> None:
        if weights.scaling:
            raise TypeError(
                "w1 is FP8, which GroupedMMExperts cannot run; "
                "expected bf16, fp16 or fp32 weights, or TritonExperts"
            )
        unit = 16 // weights.w2.element_size()
        if any(size % unit for size in weights.w2.shape[1:]):
            raise ValueError(
                f"w2 has shape {list(weights.w2.shape)}, which GroupedMMExperts cannot run; "
                f"expected K and N to be multiples of {unit}, or TritonExperts"
            )

    def apply(self, activations: Tokens, weights: Weights) -> Tensor:
        x, experts, top_k = activations.x, len(weights.w1), activations.topk_ids.shape[1]
        ids = activations.local_ids(experts).flatten()
        if 0 in (len(ids), weights.w2.numel()):
            return _recorded(activations, weights)
        ordered, slots = ids.sort(stable=True)
        each = torch.arange(experts, device=x.device)
        ends = torch.searchsorted(ordered, each, right=True, out_int32=True)
        rows = torch.empty_like(ids).scatter_(0, slots, torch.arange(len(ids), device=x.device))
        positions = torch.where(ids < experts, rows, -1).view(-1, top_k)
        copies = movement.copied(x, positions, lambda x: x[slots // top_k])
        gate, up = _grouped(copies, weights.w1, ends).chunk(2, 1)
        if weights.activation == "silu":
            hidden = swiglu(gate, up)
        else:
            hidden = geglu(gate, up, approximate="none" if weights.activation == "gelu" else "tanh")
        results = _grouped(hidden, weights.w2, ends)
        return movement.combined(results, positions, activations.topk_weights)


def _recorded(tokens: Tokens, weights: Weights) -> Tensor:
    x, _, router, ids, expert_map, _ = tokens
    return fused_moe(
        x,
        weights.w1,
        weights.w2,
        x.new_ones(ids.shape) if router is None else router,
        ids,
        activation=weights.activation,
        expert_map=expert_map,
        w1_bias=weights.w1_bias,
        w2_bias=weights.w2_bias,
        limit=weights.limit,
        interleaved=weights.interleaved,
    )


def _grouped(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return torch._grouped_mm(rows.contiguous(), dense_and_aligned(weight).mT, offs=ends)
