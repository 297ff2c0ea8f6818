"""The losses, forward and backward, at Llama 3's vocabulary."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from kernelzoo_bench.asv.benchmark import KernelBenchmark, WallClockBenchmark
from kernelzoo_bench.case import Case, Draw, Function, dtype_named, require

from . import peers, quack_peers
from .references import loss as reference


def _loss_gradient(draw: Draw, value: float = 1.0) -> Tensor:
    return torch.full((), value, device=draw.device)


def _of_logits(rows: int, classes: int, dtype: str, in_place: bool = False, **options: Any) -> Case:
    element, eager = dtype_named(dtype), partial(reference.cross_entropy, **options)
    quack = {} if options else {"quack": partial(quack_peers.cross_entropy, in_place)}
    return Case(
        inputs=lambda draw: [
            draw.normal(rows, classes, dtype=element, grad=True),
            draw.integers(rows, below=classes),
            _loss_gradient(draw),
        ],
        output_grads=1,
        overwrites=(0,) if in_place else (),
        ours=partial(require("kernelzoo", "cross_entropy"), inplace_backward=in_place, **options),
        reference=eager,
        peers={"compile": peers.compiled(eager), **quack},
        # Forward reads the logits. Backward reads them again, and writes their gradient.
        bytes_moved=3 * rows * classes * element.itemsize,
    )


class CrossEntropy(WallClockBenchmark):
    """In a loop, since Liger waits for the GPU and so cannot be captured in a graph."""

    op_name = "cross_entropy"
    param_names = ["rows", "classes", "inplace_backward", "dtype"]
    params = [[512, 4096], [128256], [False, True], ["bfloat16"]]
    headline = [[4096], [128256], [False], ["bfloat16"]]
    routine = {"rows": [4096], "inplace_backward": [False]}

    def case(self, rows: int, classes: int, inplace_backward: bool, dtype: str) -> Case:
        case = _of_logits(rows, classes, dtype, inplace_backward)
        liger = partial(peers.liger_cross_entropy, inplace_backward)
        return replace(case, peers={"liger": liger, **case.peers}, loop=True, tokens=rows)


class CrossEntropyKernels(KernelBenchmark):
    """The device's time alone, also at GPT-2's odd vocabulary."""

    op_name = "cross_entropy"
    param_names = ["rows", "classes", "dtype"]
    params = [[32, 512], [50257, 128256], ["bfloat16"]]
    headline = [[512], [128256], ["bfloat16"]]
    routine = {"rows": [512]}
    options: ClassVar[dict[str, Any]] = {}

    def case(self, rows: int, classes: int, dtype: str) -> Case:
        return _of_logits(rows, classes, dtype, **self.options)


class CappedCrossEntropy(CrossEntropyKernels):
    """The device's time alone, with Gemma 2's soft cap and vocabulary."""

    params = headline = [[512], [256000], ["bfloat16"]]
    options = {"softcap": 30.0}


class LinearCrossEntropy(WallClockBenchmark):
    """Llama 3.1 8B's head with its loss, in a loop, with gradients for x and the weight."""

    param_names = ["rows", "hidden", "classes", "dtype"]
    params = [[512, 8192], [4096], [128256], ["bfloat16"]]
    headline = [[8192], [4096], [128256], ["bfloat16"]]
    routine = {"rows": [8192]}
    loss_gradient: ClassVar[float] = 1.0

    def case(self, rows: int, hidden: int, classes: int, dtype: str) -> Case:
        element = dtype_named(dtype)
        return Case(
            inputs=lambda draw: [
                draw.normal(rows, hidden, dtype=element, grad=True),
                draw.normal(classes, hidden, dtype=element, std=hidden**-0.5, grad=True),
                draw.integers(rows, below=classes),
                _loss_gradient(draw, self.loss_gradient),
            ],
            output_grads=1,
            ours=require("kernelzoo", "linear_cross_entropy"),
            reference=reference.linear_cross_entropy,
            peers={
                "liger": peers.liger_linear_cross_entropy,
                "liger_large_chunks": partial(peers.liger_linear_cross_entropy, 2048),
                "compile": peers.compiled(reference.linear_cross_entropy),
                "quack": partial(quack_peers.linear_cross_entropy, 4096),
                "quack_whole": partial(
                    quack_peers.linear_cross_entropy, 128 * math.ceil(rows / 128)
                ),
            },
            loop=True,
            bytes_moved=3 * (rows + classes) * hidden * element.itemsize,
            flops=6 * rows * hidden * classes,
            flops_dtype=element,
            tokens=rows,
        )


class NarrowLinearCrossEntropy(LinearCrossEntropy):
    """Qwen3 0.6B's head, where the softmax is a far larger share of the work."""

    params = headline = [[8192], [1024], [151936], ["bfloat16"]]


class ScaledLinearCrossEntropy(LinearCrossEntropy):
    """The same where the loss is divided before `backward`, as by gradient accumulation."""

    routine = {"rows": []}
    loss_gradient = 1 / 3


class LinearLogprobs(WallClockBenchmark):
    """Llama 3.1 8B's head as TRL's trainers use it, in a loop. Entropy and argmax are computed too.

    `gradients` is "x" for a frozen head, as with LoRA, "both", or "none" for a reference model.
    """

    param_names = ["rows", "hidden", "classes", "gradients", "dtype"]
    params = [[2048, 8192], [4096], [128256], ["none", "x", "both"], ["bfloat16"]]
    headline = [[8192], [4096], [128256], ["x"], ["bfloat16"]]
    routine = {"rows": [2048], "gradients": ["x"]}

    def case(self, rows: int, hidden: int, classes: int, gradients: str, dtype: str) -> Case:
        if gradients not in ("none", "x", "both"):
            raise ValueError(f"gradients is {gradients!r}; expected 'none', 'x' or 'both'")
        element, for_x, for_weight = dtype_named(dtype), gradients != "none", gradients == "both"
        ours, eager = (
            partial(_logprob, op)
            for op in (require("kernelzoo", "linear_logprobs"), reference.linear_logprobs)
        )
        gemms = 1 + for_x + for_weight
        return Case(
            inputs=lambda draw: [
                draw.normal(rows, hidden, dtype=element, grad=for_x),
                draw.normal(classes, hidden, dtype=element, std=hidden**-0.5, grad=for_weight),
                draw.integers(rows, below=classes),
                *([draw.normal(rows, dtype=torch.float32)] if for_x else []),
            ],
            output_grads=int(for_x),
            ours=ours,
            reference=eager,
            peers={
                "trl": peers.trl_logprobs,
                "compile": lambda: partial(_logprob, peers.compiled(reference.linear_logprobs)()),
            },
            loop=True,
            bytes_moved=gemms * (rows + classes) * hidden * element.itemsize,
            flops=2 * gemms * rows * hidden * classes,
            flops_dtype=element,
            tokens=rows,
        )


def _logprob(op: Function, x: Tensor, weight: Tensor, target: Tensor) -> Any:
    return op(x, weight, target)[0]
