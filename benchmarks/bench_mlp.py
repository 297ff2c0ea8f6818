"""The gated MLP, and the gated activations alone. `bench_norm` lists what each class inherits."""

from functools import partial
from typing import ClassVar

from torch import Tensor

from kernelzoo_bench.asv.benchmark import KernelBenchmark
from kernelzoo_bench.case import Case, Draw, dtype_named, require

from . import hub_peers, peers, quack_peers
from .references import mlp as reference

_SEQUENCE = 128


class GEGLUMLP(KernelBenchmark):
    """The forward pass, from decoding to the headline: a batch of 64 sequences of 128 tokens."""

    param_names = ["tokens", "hidden", "intermediate", "dtype"]
    params = [[1, 16, 32, 128, 1024, 8192], [768], [3072], ["bfloat16"]]
    headline = [[8192], [768], [3072], ["bfloat16"]]
    routine = {"tokens": [16, 128, 8192]}
    timeout = peers.TUNING_TIMEOUT
    activation: ClassVar[str] = "gelu_tanh"
    training: ClassVar[bool] = False

    def case(self, tokens: int, hidden: int, intermediate: int, dtype: str) -> Case:
        element, activation, training = dtype_named(dtype), self.activation, self.training
        sequence = 1 if tokens % _SEQUENCE else _SEQUENCE
        shape = (tokens // sequence, sequence, hidden)

        def inputs(draw: Draw) -> list[Tensor]:
            leaf = partial(draw.normal, dtype=element, grad=training)
            return [
                leaf(*shape),
                leaf(intermediate, hidden, std=hidden**-0.5),
                leaf(intermediate, hidden, std=hidden**-0.5),
                leaf(hidden, intermediate, std=intermediate**-0.5),
                *([draw.normal(*shape, dtype=element)] if training else []),
            ]

        eager = partial(reference.gated_mlp, activation=activation)
        # Forward reads x and the weights, and writes y. Backward reads them again with the
        # gradient of y, and writes theirs.
        passes = (5, 9) if training else (2, 3)
        return Case(
            inputs=inputs,
            output_grads=int(training),
            ours=partial(require("kernelzoo", "gated_mlp"), activation=activation),
            reference=eager,
            peers={
                "liger": partial(peers.liger_gated_mlp, activation),
                "compile": peers.compiled(eager),
                "quack": partial(quack_peers.gated_mlp, activation, training),
            },
            tuning=("quack",),
            hub_peer=partial(hub_peers.gated_mlp, activation, hidden, intermediate),
            bytes_moved=(passes[0] * tokens + passes[1] * intermediate) * hidden * element.itemsize,
            flops=(18 if training else 6) * tokens * hidden * intermediate,
            flops_dtype=element,
        )


class GEGLUMLPTraining(GEGLUMLP):
    """Forward and backward, with gradients for x and all three weights."""

    params = [[1024, 8192], [768], [3072], ["bfloat16"]]
    routine = {"tokens": [8192]}
    training = True


class GEGLUMLPLarge(GEGLUMLP):
    """The forward pass at Gemma 2 2B's sizes."""

    params = [[16, 8192], [2304], [9216], ["bfloat16"]]
    headline = [[8192], [2304], [9216], ["bfloat16"]]
    routine = {"tokens": [8192]}


class GEGLUMLPLargeTraining(GEGLUMLPLarge):
    """Forward and backward at Gemma 2 2B's sizes."""

    params = [[8192], [2304], [9216], ["bfloat16"]]
    routine = {"tokens": []}
    training = True


class SwiGLUMLP(GEGLUMLP):
    """The forward pass at Llama 3.1 8B's sizes."""

    params = [[1, 32, 4096], [4096], [14336], ["bfloat16"]]
    headline = [[4096], [4096], [14336], ["bfloat16"]]
    routine = {"tokens": [1]}
    activation = "silu"


class SwiGLUMLPTraining(SwiGLUMLP):
    """Forward and backward at Llama 3.1 8B's sizes."""

    params = [[4096], [4096], [14336], ["bfloat16"]]
    training = True


class GatedActivationTraining(KernelBenchmark):
    """The activation alone, forward and backward, as a module with adapters or biases runs it."""

    op_name = "geglu, swiglu"
    param_names = ["op", "rows", "width", "dtype"]
    params = [["geglu", "swiglu"], [128, 8192], [3072], ["bfloat16"]]
    routine = {"op": ["swiglu"], "rows": [8192]}

    def case(self, op: str, rows: int, width: int, dtype: str) -> Case:
        element = dtype_named(dtype)
        if op not in ("geglu", "swiglu"):
            raise ValueError(f"op is {op!r}; expected 'geglu' or 'swiglu'")
        return Case(
            inputs=lambda draw: [
                draw.normal(rows, width, dtype=element, grad=grad) for grad in (True, True, False)
            ],
            output_grads=1,
            ours=require("kernelzoo", op),
            reference=getattr(reference, op),
            peers={
                "liger": partial(peers.liger_activation, op),
                "compile": peers.compiled(getattr(reference, op)),
            },
            # Forward reads two and writes one; backward reads three and writes two.
            bytes_moved=8 * rows * width * element.itemsize,
        )
