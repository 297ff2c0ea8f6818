"""Rival mixtures of experts with SiLU. They take x, w1, w2, the routing, and any weight scales."""

import os
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import silu

from kernelzoo_bench.case import Function, require

from .references.fp8 import FP8, LARGEST


def _sort(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Return the slots in the order of their experts, and where each expert's end."""
    ordered, slots = ids.flatten().sort()
    each = torch.arange(experts, device=ids.device, dtype=ids.dtype)
    return slots, torch.searchsorted(ordered, each, right=True, out_int32=True)


def _combine(rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    places = torch.empty_like(slots).scatter_(
        0, slots, torch.arange(len(slots), device=rows.device)
    )
    chosen = rows[places.view(weights.shape)]
    if (
        torch.compiler.is_compiling()
    ):  # This fuses with the gather, and eagerly a multiplication is faster.
        return (chosen * weights[..., None]).sum(1).to(rows.dtype)
    return torch.bmm(weights.to(rows.dtype)[:, None], chosen)[:, 0]


def grouped_mm(x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    slots, ends = _sort(ids, len(w1))
    gate, up = torch._grouped_mm(x[slots // ids.shape[1]], w1.mT, offs=ends).chunk(2, 1)
    return _combine(torch._grouped_mm(silu(gate) * up, w2.mT, offs=ends), slots, weights)


def scaled_grouped_mm(
    x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, s1: Tensor, s2: Tensor
) -> Tensor:
    """With scales for each token and each row of weights, and the faster, less exact sums."""
    slots, ends = _sort(ids, len(w1))

    def gemm(rows: Tensor, w: Tensor, w_scale: Tensor) -> Tensor:
        scale = rows.abs().amax(1).float().clamp(min=1e-12) / LARGEST
        values = (rows / scale[:, None]).clamp(-LARGEST, LARGEST).to(FP8)
        return torch._scaled_grouped_mm(
            values, w.mT, scale, w_scale[..., 0], ends, out_dtype=x.dtype, use_fast_accum=True
        )

    gate, up = gemm(x[slots // ids.shape[1]], w1, s1).chunk(2, 1)
    return _combine(gemm(silu(gate) * up, w2, s2), slots, weights)


def liger() -> Function:
    """It waits for the GPU."""
    moe = require("liger_kernel.ops.fused_moe", "LigerFusedMoEFunction.apply")
    return lambda x, w1, w2, weights, ids: moe(x, w1, w2, ids, weights)


def sonic(training: bool = False) -> Function:
    """SonicMoE's top-k layer without its router, on gate and up rows as ours."""
    sort, up, down, activations = (
        require("sonicmoe.functional", name)
        for name in (
            "TC_topk_router_metadata_triton",
            "_UpProjection.apply",
            "_DownProjection.apply",
            "ActivationType",
        )
    )
    swiglu = activations("swiglu")

    def run(x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        (tokens, top_k), experts, slots = ids.shape, len(w1), ids.numel()
        counts, starts, *orders = map(ids.new_empty, (experts, experts + 1, slots, slots, slots))
        sort(ids, experts, counts, starts, *orders)
        routing = (top_k, *orders, None, False, swiglu)
        hidden = up(x, w1.permute(1, 2, 0), None, starts, slots, *routing, not training, True)
        result: Tensor = down(*hidden, w2.permute(1, 2, 0), None, weights, starts, tokens, *routing)
        return result

    return run


def vllm() -> Function:
    """vLLM's Triton experts, with the tiles that it ships. It takes the keywords that ours does."""
    # Importing it changes the environment and turns cuDNN's attention off, for later cases too.
    cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    try:
        with mock.patch.dict(os.environ):
            experts = require("vllm.model_executor.layers.fused_moe.fused_moe", "fused_experts")
    finally:
        torch.backends.cuda.enable_cudnn_sdp(cudnn)
    fp8 = require("vllm.model_executor.layers.fused_moe.config", "fp8_w8a8_moe_quant_config")

    def run(*tensors: Tensor, **scaling: Any) -> Tensor:
        result: Tensor = experts(*tensors, quant_config=fp8(**scaling) if scaling else None)
        return result

    return run
