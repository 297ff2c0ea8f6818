"""One fine-tuning step of Qwen3-30B-A3B, a mixture of experts."""

from kernelzoo_bench.asv.benchmark import WallClockBenchmark
from kernelzoo_bench.workload import Workload

from .fine_tuning import QWEN3_MOE
from .steps import step


class Qwen3MoEStep(WallClockBenchmark):
    """The first few layers, with the whole embedding and head.

    The parameters take the same values as `LlamaStep`'s, and "mlp" stands for the experts.
    """

    op_name = "patch"
    param_names = ["model", "layers", "batch", "sequence", "kernels"]
    params = [[QWEN3_MOE], [8], [1], [4096], ["all"]]
    routine = {"kernels": []}
    timeout = 900

    def case(self, model: str, layers: int, batch: int, sequence: int, kernels: str) -> Workload:
        return step(model, layers, batch, sequence, kernels)
