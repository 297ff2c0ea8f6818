"""A fine-tuning step as a workload: forward, backward and AdamW in bf16, by the wall clock.

The eager baseline is stock transformers with torch's fused AdamW, which the peers have too.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kernelzoo_bench.case import Function, require
from kernelzoo_bench.workload import Workload

from . import fine_tuning, llama_peers
from .fine_tuning import Implementation, Lora

_MODEL_PARTS = ("norm", "mlp", "rope", "loss")
_PARTS = (*_MODEL_PARTS, "adamw")
_MODES = ("compile", "in_backward")


def step(
    model: str,
    layers: int | None,
    batch: int,
    sequence: int,
    kernels: str,
    lora: Lora | None = None,
) -> Workload:
    if batch < 1 or sequence < 2:
        raise ValueError(f"batch is {batch} and sequence {sequence}; expected at least 1 and 2")
    config = fine_tuning.configure(model, layers)
    kinds = getattr(config, "layer_types", None) or [None]
    small = fine_tuning.first_layers(config, 1 + max(map(kinds.index, kinds)))  # One of each kind.
    top_k = getattr(config, "num_experts_per_tok", 0)
    ours = _implementation(kernels, has_experts=top_k > 0)
    outline = fine_tuning.from_config(config, torch.device("meta"))
    if not any(name.endswith("layers.0.self_attn.q_proj") for name, _ in outline.named_modules()):
        raise ValueError(f"model is a {type(outline).__name__}; expected one with Llama's layers")
    weights = sum(weight.numel() for weight in outline.parameters())
    linears = [m for m in outline.modules() if isinstance(m, torch.nn.Linear)]
    # For each token and query width: two GEMMs with half of the sequence, three times over.
    attention = sum(layer.self_attn.q_proj.out_features for layer in outline.base_model.layers)
    # Frozen weights take part in two GEMMs, and trained ones in three.
    in_experts = sum(top_k * w[0].numel() for w in outline.parameters() if w.dim() == 3)
    in_linears = (sum(m.weight.numel() for m in linears) + in_experts) * (4 if lora else 6)
    flops = batch * sequence * (in_linears + 6 * attention * sequence)
    rivals: dict[str, Callable[[], Implementation]] = {
        "liger": partial(llama_peers.liger, fused_head=True),
        "liger_logits": partial(llama_peers.liger, fused_head=False),
        "compile_liger": llama_peers.compiled_liger,
    }
    return Workload(
        build=partial(fine_tuning.Job, model, config, batch, sequence, lora),
        build_small=partial(fine_tuning.Job, model, small, batch, sequence, lora),
        ours=ours,
        reference=Implementation(),
        peers=rivals if "all" in kernels.split("+") else {},
        probe=fine_tuning.probe,
        truth=fine_tuning.truth,
        # Weights, gradients and two moments, in bf16. Adapters are small beside those.
        memory_bytes=(2 if lora else 8) * weights,
        suits_a_cpu=flops <= 1e9 and weights <= 4e6,
        # The two passes read the weights and write the gradients. AdamW reads four, writes three.
        bytes_moved=2 * (2 if lora else 3 + 7) * weights,
        flops=flops,
        tokens=batch * sequence,
    )


def _implementation(kernels: str, has_experts: bool) -> Implementation:
    if kernels == "stock":
        return Implementation()
    if kernels == "liger":
        return llama_peers.liger(fused_head=True)
    parts = {part for name in kernels.split("+") for part in (_PARTS if name == "all" else [name])}
    if not parts <= {*_PARTS, *_MODES}:
        raise ValueError(
            f"kernels is {kernels!r}; expected 'stock', 'liger', or some of all, "
            f"{', '.join(_PARTS + _MODES)} joined by '+'"
        )
    patch = partial(require("kernelzoo", "patch"), **{part: part in parts for part in _MODEL_PARTS})
    if has_experts:
        patch = partial(patch, experts="mlp" in parts)
    ours = Implementation(partial(patched, patch))
    if "compile" in parts:
        ours = Implementation(partial(fine_tuning.compiled_layers, ours.kernels))
    if parts & {"adamw", "in_backward"}:
        name = "optim.AdamWInBackward" if "in_backward" in parts else "optim.AdamW"
        ours = replace(ours, optimizer=require("kernelzoo", name))
    return ours


@contextmanager
def patched(patch: Function, model: Any) -> Iterator[None]:
    done = patch(model)
    try:
        yield
    finally:
        done.undo()
