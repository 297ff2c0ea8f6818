"""One fine-tuning step of Llama 3.1 8B."""

from dataclasses import replace

from kernelzoo_bench.asv.benchmark import WallClockBenchmark
from kernelzoo_bench.workload import Workload

from .fine_tuning import LLAMA
from .steps import step

_KERNELS = ["stock", "norm", "loss", "norm+loss", "all", "liger"]


class LlamaStep(WallClockBenchmark):
    """The first few layers, with the whole embedding and head.

    `kernels` is "stock", "liger", "all", or some of norm, mlp, rope, loss and adamw joined by "+".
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
    params = [[LLAMA], [1], [512, 4096], _KERNELS]
    headline = [[LLAMA], [1], [512], ["all"]]
    routine = {"kernels": []}
    timeout = 900

    def case(self, model: str, batch: int, sequence: int, kernels: str) -> Workload:
        return replace(step(model, None, batch, sequence, kernels), on_request=True)
