"""The FP8 feed-forward blocks, and quantisation. `bench_norm` lists what each class inherits."""

from functools import partial
from typing import Any

import torch

from kernelzoo_bench.asv.benchmark import KernelBenchmark
from kernelzoo_bench.case import Case, Draw, require

from . import fp8_peers, peers
from .cards import require_fp8
from .references import fp8 as reference
from .references.fp8 import FP8


def block_inputs(draw: Draw, region: str, tokens: int, hidden: int, intermediate: int) -> list[Any]:
    """The distributions of FlashRT's own benchmark, where every scale is 1."""
    normal = partial(draw.normal, dtype=torch.bfloat16)
    ones = partial(torch.ones, dtype=torch.bfloat16, device=draw.device)
    weights = [
        draw.normal(intermediate, hidden, dtype=FP8, std=0.02),
        normal(intermediate, std=0.01),
        ones(intermediate),
        draw.normal(hidden, intermediate, dtype=FP8, std=0.02),
        normal(hidden, std=0.01),
    ]
    residual = normal(tokens, hidden)
    if region == "gated":
        x = draw.normal(tokens, hidden, dtype=FP8, std=0.2)
        return [x, *weights, normal(tokens, hidden), residual, 1.0, 1.0, 1.0]
    return [normal(tokens, hidden, std=0.2), ones(hidden), *weights, residual, 1.0, 1.0, 1.0, 1.0]


class FP8Gated(KernelBenchmark):
    """`fp8_ffn_gated` on M tokens. Eager is the exact sequence in fp32."""

    op_name = "fp8_ffn_gated"
    param_names = ["region", "M", "hidden", "intermediate"]
    params = [["gated"], [1, 8, 21, 32], [1024], [4096]]
    routine = {"M": [1, 32]}

    def case(self, region: str, tokens: int, hidden: int, intermediate: int) -> Case:
        if region not in ("gated", "residual"):
            raise ValueError(f"region is {region!r}; expected 'gated' or 'residual'")
        ours = require("kernelzoo", f"fp8_ffn_{region}")
        require_fp8()
        # x, the gate if there is one, the residual and the output; then the vectors.
        token_bytes, vector_bytes = (7, 2) if region == "gated" else (6, 4)
        return Case(
            inputs=lambda draw: block_inputs(draw, region, tokens, hidden, intermediate),
            ours=ours,
            reference=getattr(reference, f"fp8_ffn_{region}"),
            peers={"scaled_mm": partial(fp8_peers.scaled_mm, region, 1.0, 1.0)},
            bytes_moved=(2 * intermediate + token_bytes * tokens + vector_bytes) * hidden
            + 4 * intermediate,
            flops=4 * tokens * hidden * intermediate,
            flops_dtype=FP8,
        )


class FP8Residual(FP8Gated):
    """`fp8_ffn_residual`, which also quantises its input."""

    op_name = "fp8_ffn_residual"
    params = [["residual"], [1, 51, 144, 188], [512], [2048]]
    routine = {"M": [1, 188]}


class FP8Large(FP8Gated):
    """Sizes beyond the small batches that the blocks are built for."""

    op_name = "fp8_ffn_gated, fp8_ffn_residual"
    params = [["residual"], [16, 4096], [2048], [8192]]


class QuantizeFP8(KernelBenchmark):
    """A bf16 matrix, with a scale for all of it, for each row, or for each block."""

    param_names = ["granularity", "rows", "width"]
    params = [["tensor", "row", "1x128", "128x128"], [4096], [4096]]

    def case(self, granularity: str, rows: int, width: int) -> Case:
        sizes = [int(size) for size in granularity.split("x") if size.isdigit()]
        option = tuple(sizes) or granularity
        eager = partial(reference.quantize_fp8, granularity=option)
        return Case(
            inputs=lambda draw: [draw.normal(rows, width, dtype=torch.bfloat16)],
            ours=partial(require("kernelzoo", "quantize_fp8"), granularity=option),
            reference=eager,
            peers={"compile": peers.compiled(eager)},
            bytes_moved=3 * rows * width,
        )
