"""Rotary position embedding, forward and backward, with four query heads to a key head."""

import torch
from torch import Tensor

from kernelzoo_bench.asv.benchmark import KernelBenchmark
from kernelzoo_bench.case import Case, Draw, dtype_named, require

from . import peers
from .references import rotary as reference


class RopeTraining(KernelBenchmark):
    """Heads lie as a projection leaves them, token by token."""

    param_names = ["positions", "key_heads", "width", "dtype"]
    params = [[512, 4096], [8], [128], ["bfloat16"]]
    routine = {"positions": [512]}

    def case(self, positions: int, key_heads: int, width: int, dtype: str) -> Case:
        element = dtype_named(dtype)

        def inputs(draw: Draw) -> list[Tensor]:
            q, k, *grads = (
                draw.normal(1, positions, heads, width, dtype=element).transpose(1, 2)
                for heads in (4 * key_heads, key_heads) * 2
            )
            angles = draw.normal(1, positions, width // 2, dtype=torch.float32).repeat(1, 1, 2)
            tables = angles.cos().to(element), angles.sin().to(element)
            return [q.requires_grad_(), k.requires_grad_(), *tables, *grads]

        return Case(
            inputs=inputs,
            output_grads=2,
            ours=require("kernelzoo", "rope"),
            reference=reference.rope,
            peers={"liger": peers.liger_rope, "compile": peers.compiled(reference.rope)},
            # Each pass reads the tables and the heads, and writes the heads.
            bytes_moved=2 * (2 + 10 * key_heads) * positions * width * element.itemsize,
        )
