"""Linear layers and gated MLPs on FP8 weights. `bench_norm` lists what each class inherits."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kernelzoo_bench.asv.benchmark import KernelBenchmark
from kernelzoo_bench.case import Case, Draw, Function, require

from . import scaled_mm_peers
from .cards import require_fp8
from .references import scaled_mm as reference
from .references.fp8 import FP8

_FP8_STD = 48


def fp8_weight(draw: Draw, rows: int, columns: int, scales: str) -> tuple[Tensor, Tensor]:
    """Return a weight and its scales, which together keep the size of the layer's inputs."""
    blocks = math.ceil(rows / reference.BLOCK), math.ceil(columns / reference.BLOCK)
    shape = {"tensor": (), "row": (rows, 1), "block": blocks}[scales]
    scale = draw.normal(*shape, std=0.2).exp() / (_FP8_STD * max(1, columns) ** 0.5)
    return draw.normal(rows, columns, dtype=FP8, std=_FP8_STD), scale


def _case(op: str, scales: str, tokens: int, shapes: list[tuple[int, int]]) -> Case:
    if scales not in ("tensor", "row", "block"):
        raise ValueError(f"scales is {scales!r}; expected 'tensor', 'row' or 'block'")
    ours = require("kernelzoo", op)
    require_fp8()

    def inputs(draw: Draw) -> list[Tensor]:
        x = draw.normal(tokens, shapes[0][1], dtype=torch.bfloat16)
        return [x, *[tensor for shape in shapes for tensor in fp8_weight(draw, *shape, scales)]]

    # Each peer has the same scales as we do.
    peers: dict[str, Callable[[], Function]] = {}
    if scales == "block":
        peers["deepgemm"] = partial(scaled_mm_peers.deepgemm, op)
        peers["deepgemm_compiled"] = partial(scaled_mm_peers.deepgemm_compiled, op)
    elif scales == "row":
        peers["scaled_mm"] = partial(scaled_mm_peers.row_wise, op)
    weights = sum(map(math.prod, shapes))
    return Case(
        inputs=inputs,
        ours=ours,
        reference=getattr(reference, op),
        peers=peers,
        bytes_moved=weights + 2 * tokens * (shapes[0][1] + shapes[-1][0]),
        flops=2 * tokens * weights,
        flops_dtype=FP8,
        tokens=tokens,
    )


class FP8SwiGLU(KernelBenchmark):
    """Llama 3.1 8B's SwiGLU MLP on M tokens. Eager is the exact sequence in fp32."""

    op_name = "fp8_gated_mlp"
    param_names = ["scales", "M", "hidden", "intermediate"]
    params = [["block", "row"], [1, 16, 128, 1024, 4096], [4096], [14336]]
    routine = {"scales": ["block"], "M": [16, 1024]}

    def case(self, scales: str, tokens: int, hidden: int, intermediate: int) -> Case:
        shapes = [(intermediate, hidden), (intermediate, hidden), (hidden, intermediate)]
        return _case("fp8_gated_mlp", scales, tokens, shapes)


class FP8Linear(KernelBenchmark):
    """That model's attention output layer, which maps K features to N."""

    op_name = "fp8_linear"
    param_names = ["scales", "M", "K", "N"]
    params = [["block", "row"], [1, 128, 4096], [4096], [4096]]
    routine = {"scales": ["block"], "M": [1]}

    def case(self, scales: str, tokens: int, k: int, width: int) -> Case:
        return _case("fp8_linear", scales, tokens, [(width, k)])
