"""One fine-tuning step of Llama 3.1 8B, and one decoded token."""

from dataclasses import replace

from kernelzoo_bench.asv.benchmark import WallClockBenchmark
from kernelzoo_bench.workload import Workload

from . import decoding
from .fine_tuning import LLAMA, Lora
from .steps import step

_KERNELS = ["stock", "norm", "loss", "norm+loss", "all", "liger"]


class LlamaStep(WallClockBenchmark):
    """The first few layers, with the whole embedding and head.

    `kernels` is "stock", "liger", or some of norm, mlp, rope, loss and adamw joined by "+". "all"
    is those five. "compile" also compiles each layer, and "in_backward" takes `AdamWInBackward`.
    `model` may also be a folder or a name on the Hugging Face Hub, whose weights are then used.
    """

    op_name = "patch"
    param_names = ["model", "layers", "batch", "sequence", "kernels"]
    params = [[LLAMA], [2], [1], [512, 4096], _KERNELS]
    headline = [[LLAMA], [2], [1], [512], ["all"]]
    routine = {"sequence": [512], "kernels": ["all"]}

    def case(self, model: str, layers: int, batch: int, sequence: int, kernels: str) -> Workload:
        return step(model, layers, batch, sequence, kernels)


class FullLlamaStep(WallClockBenchmark):
    """All layers. It takes 60 GiB and more, and runs only with KERNELZOO_LARGE=1."""

    op_name = "patch"
    param_names = ["model", "batch", "sequence", "kernels"]
    params = [[LLAMA], [1], [512, 4096], [*_KERNELS, "all+in_backward"]]
    headline = [[LLAMA], [1], [512], ["all"]]
    routine = {"kernels": []}
    timeout = 900

    def case(self, model: str, batch: int, sequence: int, kernels: str) -> Workload:
        return replace(step(model, None, batch, sequence, kernels), on_request=True)


class LoraLlamaStep(WallClockBenchmark):
    """All layers, with LoRA on all their linear layers. It runs only with KERNELZOO_LARGE=1."""

    op_name = "patch"
    param_names = ["model", "rank", "dropout", "sequence", "kernels"]
    params = [[LLAMA], [16], [0.0, 0.05], [512, 2048], ["all", "all+compile"]]
    headline = [[LLAMA], [16], [0.0], [2048], ["all"]]
    routine = {"kernels": []}
    timeout = 900

    def case(self, model: str, rank: int, dropout: float, sequence: int, kernels: str) -> Workload:
        workload = step(model, None, 1, sequence, kernels, Lora(rank, dropout))
        return replace(workload, on_request=True)


class LlamaDecodeStep(WallClockBenchmark):
    """One token on a static `cache` of so many positions. It runs only with KERNELZOO_LARGE=1.

    The weights are random. With "fp8" they are in blocks, but for the head and the embedding. Both
    peers then run a bf16 model with the same values, and peak memory includes both models.
    """

    op_name = "patch"
    param_names = ["model", "layers", "weights", "cache"]
    params = [[LLAMA], [32], ["bf16", "fp8"], [256]]
    headline = [[LLAMA], [32], ["fp8"], [256]]
    routine = {"weights": []}
    timeout = 900

    def case(self, model: str, layers: int, weights: str, cache: int) -> Workload:
        return replace(decoding.token(model, layers, weights, cache), on_request=True)
