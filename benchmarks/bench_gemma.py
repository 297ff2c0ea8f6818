"""One fine-tuning step of Gemma 3."""

from kernelzoo_bench.asv.benchmark import WallClockBenchmark
from kernelzoo_bench.workload import Workload

from .fine_tuning import GEMMA_1B, GEMMA_4B
from .steps import step


class Gemma3Step(WallClockBenchmark):
    """The whole language model. The parameters take the same values as `LlamaStep`'s."""

    op_name = "patch"
    param_names = ["model", "batch", "sequence", "kernels"]
    params = [[GEMMA_1B, GEMMA_4B], [1], [512, 4096], ["all"]]
    headline = [[GEMMA_1B], [1], [4096], ["all"]]
    routine = {"kernels": []}
    timeout = 900

    def case(self, model: str, batch: int, sequence: int, kernels: str) -> Workload:
        return step(model, None, batch, sequence, kernels)
