"""What a mixture of experts computes, expert by expert as transformers' eager code does.

It waits for the GPU. With FP8 weights the GEMMs are in fp32, or in fp64 on fp64 inputs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .fp8 import spread, through_fp8
from .mlp import ACTIVATIONS

_BLOCK = 128


def _hidden(both: Tensor, activation: str, limit: float | None, interleaved: bool | None) -> Tensor:
    if activation == "swigluoai":
        limit, interleaved = 7.0 if limit is None else limit, interleaved is not False
    gate, up = (both[:, 0::2], both[:, 1::2]) if interleaved else both.tensor_split(2, dim=1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "swigluoai":
        return (up + 1) * (gate * (gate * 1.702).sigmoid())
    return ACTIVATIONS[activation](gate) * up


def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str = "silu",
    expert_map: Tensor | None = None,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    block_shape: Sequence[int] | None = None,
    per_act_token_quant: bool = False,
    apply_router_weight_on_input: bool = False,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    limit: float | None = None,
    interleaved: bool | None = None,
) -> Tensor:
    count, dtype = hidden_states.shape[:-1].numel(), hidden_states.dtype
    x, weights, ids = (
        t.reshape(count, t.shape[-1]) for t in (hidden_states, topk_weights, topk_ids)
    )
    if apply_router_weight_on_input:
        x, weights = (x * weights).to(dtype), torch.ones_like(weights)
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.where(known, expert_map[ids * known], -1)
    experts = [expert for expert in ids.unique().tolist() if 0 <= expert < len(w1)]
    experts = experts or [0][: len(w1)]  # So that the gradients are zeros, and not missing.
    slots = [torch.where(ids == expert) for expert in experts]
    granularity = (1, _BLOCK) if block_shape else "row" if per_act_token_quant else "tensor"

    # Indexing would make a gradient of all the experts' size for each one. Without gradients it is
    # the faster way, since it skips the experts that no token chose.
    first, second = (w.unbind() if w.requires_grad else w for w in (w1, w2))

    def linear(
        rows: Tensor, w: Tensor, scale: Tensor | None, bias: Tensor | None, expert: int
    ) -> Tensor:
        if scale is not None:
            own = spread(scale[expert], block_shape, w.shape) if block_shape else scale[expert]
            w = w.to(rows.dtype) * own
        product = rows @ w.T if bias is None else bias[expert].to(w.dtype).addmm(rows, w.T)
        return product.to(dtype)

    if w1_scale is not None:
        x = through_fp8(x, a1_scale, granularity)
    hidden = []
    for expert, (tokens, _) in zip(experts, slots, strict=True):
        both = linear(x[tokens], first[expert], w1_scale, w1_bias, expert)
        hidden.append(_hidden(both, activation, limit, interleaved))
    if w2_scale is not None and hidden:
        together = through_fp8(torch.cat(hidden), a2_scale, granularity)
        hidden = list(together.split([len(rows) for rows in hidden]))
    out = torch.zeros_like(x, dtype=torch.promote_types(dtype, torch.float32))
    for expert, (tokens, choices), rows in zip(experts, slots, hidden, strict=True):
        result = linear(rows, second[expert], w2_scale, w2_bias, expert).to(out.dtype)
        out.index_add_(0, tokens, result * weights[tokens, choices, None])
    return out.to(dtype).view(hidden_states.shape)
