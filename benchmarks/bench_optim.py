"""An optimizer's step. The eager baseline is torch's default AdamW, and the peer its fused one."""

from functools import cache, partial

import torch
from torch import Tensor

from kernelzoo_bench.asv.benchmark import KernelBenchmark
from kernelzoo_bench.case import Case, Draw, Function, dtype_named, require

# Far enough on that the bias corrections are 1, so that every call computes the same.
_STEPS_TAKEN = 100_000.0


class AdamW(KernelBenchmark):
    """The nine weights of a Llama layer. Inputs are the weights, two moments and gradients."""

    param_names = ["hidden", "intermediate", "dtype"]
    params = [[4096], [14336], ["bfloat16", "float32"]]
    routine = {"dtype": ["bfloat16"]}

    def case(self, hidden: int, intermediate: int, dtype: str) -> Case:
        element = dtype_named(dtype)
        sizes = [hidden * rows for rows in (1, hidden, hidden // 4) * 2 + (intermediate,) * 3]

        def inputs(draw: Draw) -> list[Tensor]:
            def each(std: float, mean: float = 0) -> list[Tensor]:
                return [draw.normal(size, dtype=element, std=std, mean=mean) for size in sizes]

            return [*each(0.02), *each(0.3), *each(0.1, mean=1), *each(1)]

        graphed = partial(torch.optim.AdamW, capturable=torch.cuda.is_available())
        return Case(
            inputs=inputs,
            overwrites=tuple(range(3 * len(sizes))),
            ours=_stepping(require("kernelzoo", "optim.AdamW")),
            reference=_stepping(graphed),
            peers={"fused": lambda: _stepping(partial(graphed, fused=True))},
            bytes_moved=7 * sum(sizes) * element.itemsize,
        )


def _stepping(kind: Function) -> Function:
    @cache
    def optimizer_of(*tensors: Tensor) -> torch.optim.Optimizer:
        count = len(tensors) // 4
        optimizer: torch.optim.Optimizer = kind(tensors[:count], lr=0.01)
        for place in range(count):
            weight, mean, square, weight.grad = tensors[place::count]
            step = torch.full((), _STEPS_TAKEN, device=weight.device)
            optimizer.state[weight] = {"step": step, "exp_avg": mean, "exp_avg_sq": square}
        return optimizer

    return lambda *tensors: optimizer_of(*tensors).step()
