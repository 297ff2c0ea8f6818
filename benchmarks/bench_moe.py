"""The mixture of experts, in bf16 and FP8. `bench_norm` lists what each class inherits.

M tokens of width K each choose `top_k` of the `experts`, whose intermediate width is N.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from kernelzoo_bench.asv.benchmark import KernelBenchmark
from kernelzoo_bench.case import Case, Draw, Function, require

from . import moe_peers, peers
from .cards import require_fp8
from .references import moe as reference
from .references.fp8 import FP8

_SKEWS = {"uniform": 0.0, "skewed": 1.0}
"""An expert's chance of being chosen falls with this power of its rank, as in Zipf's law."""
_QUANTIZATIONS: dict[str, dict[str, Any]] = {
    "none": {},
    "tensor": {},
    "static": {},
    "token": {"per_act_token_quant": True},
    "block": {"block_shape": [128, 128]},
}
_SCALES = ("w1_scale", "w2_scale", "a1_scale", "a2_scale")
_FP8_STD = 48
_PREPARE = {
    "local": "Local",
    "local_batched": "LocalBatched",
    "all_to_all": "AllToAll",
    "all_to_all_batched": "AllToAllBatched",
}
_EXPERTS = {
    "triton": "TritonExperts",
    "batched_triton": "BatchedTritonExperts",
    "grouped_mm": "GroupedMMExperts",
}


def _check(name: str, value: str, known: dict[str, Any]) -> None:
    if value not in known:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(known)}")


@dataclass(frozen=True)
class Layer:
    tokens: int
    top_k: int
    experts: int
    hidden: int
    intermediate: int
    routing: str
    quantization: str

    def __post_init__(self) -> None:
        _check("routing", self.routing, _SKEWS)
        _check("quantization", self.quantization, _QUANTIZATIONS)
        if self.top_k > self.experts:
            raise ValueError(f"top_k is {self.top_k}; expected at most the {self.experts} experts")

    def choices(self, seed: int = 0) -> Tensor:
        """Drawn on the CPU, so that a case knows which experts' weights it has to read."""
        generator = torch.Generator().manual_seed(seed)
        ranks = torch.randperm(self.experts, generator=torch.Generator().manual_seed(0)) + 1
        waits = torch.empty(self.tokens, self.experts).exponential_(generator=generator)
        return (waits * ranks ** _SKEWS[self.routing]).topk(self.top_k, largest=False).indices.int()

    def inputs(self, draw: Draw, rank: int = 0, ranks: int = 1) -> list[Tensor]:
        """One rank's tokens and its share of the experts, then as many of `_SCALES` as it has."""
        own = len(range(rank, self.experts, ranks))
        shapes = [(own, 2 * self.intermediate, self.hidden), (own, self.hidden, self.intermediate)]
        x = draw.normal(self.tokens, self.hidden, dtype=torch.bfloat16)
        weights = draw.normal(self.tokens, self.top_k, dtype=torch.float32).softmax(1)
        routing = [weights, self.choices(rank).to(draw.device)]
        sizes = [max(1, shape[2]) ** -0.5 for shape in shapes]
        if self.quantization == "none":
            normal = partial(draw.normal, dtype=torch.bfloat16)
            w1, w2 = (normal(*shape, std=size) for shape, size in zip(shapes, sizes, strict=True))
            return [x, w1, w2, *routing]
        w1, w2 = (draw.normal(*shape, dtype=FP8, std=_FP8_STD) for shape in shapes)
        scales = [
            draw.normal(*self._scale_shape(*shape), dtype=torch.float32, std=0.2).exp()
            * (size / _FP8_STD)
            for shape, size in zip(shapes, sizes, strict=True)
        ]
        if self.quantization == "static":
            scales += [torch.full((), largest / 448, device=draw.device) for largest in (6, 32)]
        return [x, w1, w2, *routing, *scales]

    def _scale_shape(self, experts: int, rows: int, columns: int) -> tuple[int, int, int]:
        if self.quantization == "block":
            return experts, math.ceil(rows / 128), math.ceil(columns / 128)
        return experts, rows if self.quantization == "token" else 1, 1

    def on_inputs(self, function: Function) -> Function:
        options = _QUANTIZATIONS[self.quantization]
        return lambda *t: function(*t[:5], **dict(zip(_SCALES, t[5:], strict=False)), **options)

    def peers(self, training: bool = False) -> dict[str, Callable[[], Function]]:
        found: dict[str, Callable[[], Function]] = {}
        if self.quantization == "none":
            found = {
                "grouped_mm": lambda: moe_peers.grouped_mm,
                "compile": peers.compiled(moe_peers.grouped_mm),
                "liger": moe_peers.liger,
                "sonic": partial(moe_peers.sonic, training),
            }
        elif self.quantization == "token":
            found = {"compile": peers.compiled(moe_peers.scaled_grouped_mm)}
        if not training:  # vLLM has no backward pass.
            found["vllm"] = lambda: self.on_inputs(moe_peers.vllm())
        return found

    def case(self, ours: Function) -> Case:
        fp8 = self.quantization != "none"
        if fp8:
            require_fp8()
        each = 3 * self.hidden * self.intermediate
        weight_bytes = len(self.choices().unique()) * each * (1 if fp8 else 2)
        return Case(
            inputs=self.inputs,
            ours=self.on_inputs(ours),
            reference=self.on_inputs(reference.fused_moe),
            peers=self.peers(),
            waiting=("eager", "liger"),
            tuning=("sonic",),
            bytes_moved=weight_bytes + self.tokens * (4 * self.hidden + 8 * self.top_k),
            flops=2 * self.tokens * self.top_k * each,
            flops_dtype=FP8 if fp8 else torch.bfloat16,
        )

    def training_case(self, ours: Function) -> Case:
        """With the gradients of x, both weights and the router weights."""

        def inputs(draw: Draw) -> list[Tensor]:
            *trained, ids = self.inputs(draw)
            grad = draw.normal(self.tokens, self.hidden, dtype=torch.bfloat16)
            return [*(tensor.requires_grad_() for tensor in trained), ids, grad]

        forward = self.case(ours)
        written = 2 * self.experts * 3 * self.hidden * self.intermediate
        return replace(
            forward,
            inputs=inputs,
            peers=self.peers(training=True),
            output_grads=1,
            bytes_moved=2 * forward.bytes_moved + written,
            flops=3 * forward.flops,
        )


class Qwen3MoE(KernelBenchmark):
    """`fused_moe` at the sizes of Qwen3-30B-A3B. Eager is a loop over the experts."""

    param_names = ["M", "top_k", "experts", "K", "N", "routing", "quantization"]
    params = [[1, 64, 4096], [8], [128], [2048], [768], [*_SKEWS], ["none"]]
    headline = [[64], *params[1:5], ["uniform"], ["none"]]
    routine: ClassVar[dict[str, list[Any]]] = {"routing": ["uniform"]}
    timeout = peers.TUNING_TIMEOUT

    def case(self, *params: Any) -> Case:
        return Layer(*params).case(require("kernelzoo", "fused_moe"))


class Qwen3MoEFP8(Qwen3MoE):
    params = [*Qwen3MoE.params[:5], ["uniform"], ["tensor", "token", "block"]]
    headline = [[64], *params[1:6], ["block"]]
    routine = {"M": [64], "quantization": ["tensor", "block"]}


class Qwen3MoEFP8Decoding(Qwen3MoE):
    """In block FP8, between the sizes of `Qwen3MoEFP8`."""

    params = [[8, 16, 32], *Qwen3MoEFP8.params[1:6], ["block"]]
    headline = [[16], *params[1:]]
    routine = {"M": []}


class MixtralMoE(Qwen3MoE):
    """At the sizes of Mixtral 8x7B."""

    params = [[1, 64, 4096], [2], [8], [4096], [14336], [*_SKEWS], ["none"]]
    headline = [[64], *params[1:5], ["uniform"], ["none"]]
    routine = {"M": [64, 4096], "routing": ["uniform"]}


class MixtralMoEFP8(Qwen3MoE):
    params = [*MixtralMoE.params[:5], *Qwen3MoEFP8.params[5:]]
    headline = [[64], *params[1:6], ["block"]]
    routine = {"M": [4096], "quantization": ["token"]}


class MixtralMoEFP8Decoding(Qwen3MoEFP8Decoding):
    params = [Qwen3MoEFP8Decoding.params[0], *MixtralMoEFP8.params[1:6], ["block"]]
    headline = [[8], *params[1:]]
    routine = {"M": []}


class Qwen3MoETraining(KernelBenchmark):
    """Forward and backward, in bf16."""

    param_names = Qwen3MoE.param_names[:-1]
    params = [[4096], *Qwen3MoE.params[1:-1]]
    headline = [*params[:-1], ["uniform"]]
    routine: ClassVar[dict[str, list[Any]]] = {"routing": ["uniform"]}
    timeout = peers.TUNING_TIMEOUT

    def case(self, *params: Any) -> Case:
        ours = require("kernelzoo", "fused_moe")
        require("torch", "ops.kernelzoo.fused_experts_backward")
        params += ("none",)
        return Layer(*params).training_case(ours)


class MixtralMoETraining(Qwen3MoETraining):
    params = [[4096], *MixtralMoE.params[1:-1]]
    headline = [*params[:-1], ["uniform"]]
    routine = {"routing": []}


class WideMoE(Qwen3MoE):
    """Wide tokens and narrow experts."""

    params = [[64], [4, 1], [32], [7168], [1024], [*_SKEWS], ["none"]]
    headline = [axis[:1] for axis in params]
    routine = {"top_k": [4], "routing": ["skewed"]}


class ModularMoE(KernelBenchmark):
    """`moe.ModularKernel`. With an all-to-all part, each of `world_size` ranks has M tokens."""

    param_names = ["world_size", "prepare", "experts_part", "chunk_size", *Qwen3MoE.param_names]
    params = [[1], ["local"], ["grouped_mm", "triton"], [32768], [64], [4], *WideMoE.params[2:5]]
    params += [["uniform"], ["none"]]
    routine = {"experts_part": ["grouped_mm"]}

    def case(self, ranks: int, prepare: str, experts: str, chunk_size: int, *params: Any) -> Case:
        _check("prepare", prepare, _PREPARE)
        _check("experts_part", experts, _EXPERTS)
        parallel = prepare.startswith("all_to_all")
        if ranks < 1 or (ranks > 1 and not parallel):
            expected = "1 or more" if parallel else "1, or prepare=all_to_all or all_to_all_batched"
            raise ValueError(f"world_size is {ranks}; expected {expected}")
        parts = (require("kernelzoo", f"moe.{n}")() for n in (_PREPARE[prepare], _EXPERTS[experts]))
        kernel = require("kernelzoo", "moe.ModularKernel")(*parts)
        layer = Layer(*params)
        case = replace(layer.case(partial(kernel, chunk_size=chunk_size)), peers={})
        if not parallel:
            return case

        def inputs(draw: Draw) -> list[Tensor]:
            return layer.inputs(Draw(draw.device, dist.get_rank()), dist.get_rank(), ranks)

        return replace(case, inputs=inputs, ranks=ranks)


class BatchedMoE(ModularMoE):
    params = [[1], ["local_batched"], ["batched_triton"], *ModularMoE.params[3:]]
