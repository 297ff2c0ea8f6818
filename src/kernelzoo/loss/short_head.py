"""The plan for `linear_cross_entropy` on a few rows, where the host is slower than the GPU.

A call of cuBLAS costs it several launches, and an odd vocabulary doubles those calls.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..runtime import dispatch
from ..runtime.device import Device, describe
from ..runtime.launcher import Launch
from ..runtime.sizes import ceil_div, power_of_two
from . import head, routes, short_kernels, tiles
from .arguments import Options
from .head import Gradients, Wanted


def plan(
    x: Tensor, weight: Tensor, target: Tensor, options: Options, wanted: Wanted, defer: bool
) -> Callable[..., tuple[Tensor, Gradients]] | None:
    """As `head.plan` for a head with no bias, or None where that one is better."""
    (classes, hidden), rows, device = weight.shape, target.numel(), describe(x.device)
    dense = all(tensor.is_contiguous() for tensor in (x, weight, target))
    if not (device and dense and tiles.is_short(rows, hidden, classes, x.element_size())):
        return None
    for_x, for_weight, _ = wanted
    steps, stride = routes.steps_for(x.device, classes, options), head.row_stride(classes)
    new_loss, new_records = routes.allocators(target, options)
    new_logits = dispatch.empty((rows, stride), x.dtype, x.device)
    example = torch.empty_strided((rows, classes), (stride, 1), dtype=x.dtype, device="meta")
    differentiate, unreduced = any(wanted), options.reduction == "none"
    step = steps.both(example, 0) if differentiate else steps.forward(example)
    count = steps.reduce(rows) if differentiate and options.reduction == "mean" else None
    reduce = None if unreduced else steps.reduce(rows)
    sizes = {"CLASSES": classes, "HIDDEN": hidden, "STRIDE": stride, "ROWS": tiles.SHORT_ROWS}
    block, k = tiles.SHORT_LOGITS
    project = Launch(
        short_kernels.head_logits,
        (stride // block,),
        device,
        warps=4,
        rows=rows,
        BLOCK=block,
        BLOCK_K=k,
        **sizes,
    ).run
    input_gradient = _input_gradient(device, x, rows, sizes)

    def run(
        x: Tensor, weight: Tensor, target: Tensor, bias: None, grad: Tensor | None
    ) -> tuple[Tensor, Gradients]:
        logits = new_logits()
        project(x, weight, logits)
        loss, kept = new_loss(), new_records()
        if count:
            count(target, None, kept, None)
        if differentiate:
            step(logits, target, kept, grad)
        else:
            step(logits, target, None, kept, loss if unreduced else None)
        grad_x = input_gradient(logits, weight) if for_x else None
        if reduce:
            reduce(target, None, kept, loss)
        if for_weight and not defer:
            return loss, (grad_x, head.deferred_gradient(logits, x, weight), None)
        return loss, (grad_x, logits if defer else None, None)

    return run


def _input_gradient(
    device: Device, x: Tensor, rows: int, sizes: dict[str, int]
) -> Callable[[Tensor, Tensor], Tensor]:
    hidden, (block, k) = x.shape[-1], tiles.short_gradient(device)
    split_k, blocks = tiles.short_split_k(device, hidden), ceil_div(hidden, block)
    new_partials = dispatch.empty((rows, split_k, hidden), torch.float32, x.device)
    new_gradient = dispatch.empty(tuple(x.shape), x.dtype, x.device)
    both = {"warps": 4, "HIDDEN": hidden, "SPLIT_K": split_k, "BLOCK": block}
    multiply = Launch(
        short_kernels.head_input_shares,
        (blocks, split_k),
        device,
        rows=rows,
        BLOCK_K=k,
        **sizes | both,
    )
    add_up = Launch(
        short_kernels.head_input_gradient,
        (blocks, rows),
        device,
        MOST_SPLITS=power_of_two(split_k),
        **both,
    )

    def run(grad_logits: Tensor, weight: Tensor) -> Tensor:
        parts = new_partials()
        multiply.run(grad_logits, weight, parts)
        gradient: Tensor = new_gradient()
        add_up.run(parts, gradient)
        return gradient

    return run
