"""A fine-tuning step as a workload: forward, backward and AdamW in bf16, by the wall clock.

The eager baseline is stock transformers with torch's fused AdamW, which the peers have too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kernelzoo_bench.case import Function, require
from kernelzoo_bench.workload import Workload

from . import fine_tuning, llama_peers
from .fine_tuning import Implementation

_MODEL_PARTS = ("norm", "mlp", "rope", "loss")
_PARTS = (*_MODEL_PARTS, "adamw")


def step(model: str, layers: int | None, batch: int, sequence: int, kernels: str) -> Workload:
    if batch < 1 or sequence < 2:
        raise ValueError(f"batch is {batch} and sequence {sequence}; expected at least 1 and 2")
    ours = _implementation(kernels)
    config = fine_tuning.configure(model, layers)
    outline = fine_tuning.from_config(config, torch.device("meta"))
    if not any(name.endswith("layers.0.self_attn.q_proj") for name, _ in outline.named_modules()):
        raise ValueError(f"model is a {type(outline).__name__}; expected one with Llama's layers")
    weights = sum(weight.numel() for weight in outline.parameters())
    linears = [m for m in outline.modules() if isinstance(m, torch.nn.Linear)]
    # For each token and query width: two GEMMs with half of the sequence, three times over.
    attention = sum(layer.self_attn.q_proj.out_features for layer in outline.base_model.layers)
    flops = 6 * batch * sequence * (sum(m.weight.numel() for m in linears) + attention * sequence)
    rivals = {
        "liger": partial(llama_peers.liger, fused_head=True),
        "liger_logits": partial(llama_peers.liger, fused_head=False),
    }
    return Workload(
        build=partial(fine_tuning.Job, model, config, batch, sequence),
        ours=ours,
        reference=Implementation(),
        peers=rivals if kernels == "all" else {},
        probe=fine_tuning.probe,
        truth=fine_tuning.truth,
        # Weights, gradients and two moments, in bf16.
        memory_bytes=8 * weights,
        suits_a_cpu=flops <= 1e9 and weights <= 4e6,
        # The two passes read the weights and write the gradients. AdamW reads four, writes three.
        bytes_moved=2 * (3 + 7) * weights,
        flops=flops,
        tokens=batch * sequence,
    )


def _implementation(kernels: str) -> Implementation:
    if kernels == "stock":
        return Implementation()
    if kernels == "liger":
        return llama_peers.liger(fused_head=True)
    parts = _PARTS if kernels == "all" else kernels.split("+")
    if not set(parts) <= set(_PARTS):
        raise ValueError(
            f"kernels is {kernels!r}; expected 'stock', 'liger', 'all', or some of "
            f"{', '.join(_PARTS)} joined by '+'"
        )
    patch = partial(require("kernelzoo", "patch"), **{part: part in parts for part in _MODEL_PARTS})
    ours = Implementation(partial(_patched, patch))
    return (
        replace(ours, optimizer=require("kernelzoo", "optim.AdamW")) if "adamw" in parts else ours
    )


@contextmanager
def _patched(patch: Function, model: Any) -> Iterator[None]:
    done = patch(model)
    try:
        yield
    finally:
        done.undo()
