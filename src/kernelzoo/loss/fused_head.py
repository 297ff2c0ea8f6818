"""The plan for `linear_cross_entropy` on many bf16 rows: the softmax in the first GEMM's epilogue.

That GEMM stores "powers", exp(logit - shift), in place of the logits. bf16 has fp32's range, so the
shift need only be near the row's largest logit. The label's logit nearly always is, and one dot
product gives it in advance. If it was not, the GEMM runs again with the largest logit.

With minus the sum of the others in the label's place, a row of powers is a multiple of the logits'
gradient. The factor is applied to x on its way into the weight's gradient, and to x's gradient
afterwards. So no kernel but the three GEMMs passes over a chunk's logits.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime import dispatch
from ..runtime.architectures import specialized
from ..runtime.blas import as_matrix
from ..runtime.device import Device, describe
from ..runtime.launcher import Launch
from ..runtime.layout import dense_and_aligned
from ..runtime.sizes import ceil_div
from . import fused_kernels, routes, tiles
from .arguments import Options
from .head import Gradients, Wanted, row_stride
from .head_gradients import WeightGradient, finished, input_gradient
from .launch import Step


class _Chunk(NamedTuple):
    rows: slice
    powers: Step
    check_shift: Step
    powers_again: Step
    normalize: Step
    add_to_weight: Step | None
    scale_rows: Step


def plan(
    x: Tensor, weight: Tensor, target: Tensor, options: Options, wanted: Wanted, defer: bool
) -> Callable[..., tuple[Tensor, Gradients]] | None:
    """As `head.plan`, for a head without a bias. Return None for a call that it does not suit."""
    (classes, hidden), rows, device = weight.shape, target.numel(), describe(x.device)
    for_x, for_weight, _ = wanted
    plain = not (options.label_smoothing or options.softcap or options.z_loss)
    suits = tiles.is_fused(rows, hidden, classes, x.dtype) and weight.is_contiguous()
    if defer or not (device and plain and suits and (own := specialized(device, __package__))):
        return None

    chunks = tiles.fused_chunks(rows, hidden, classes, for_weight)
    ends = list(accumulate(chunks.sizes, initial=0))
    work = [
        _chunk(device, own, weight, span, options, any(wanted))
        for span in map(slice, ends, ends[1:])
    ]
    stride, tile_count = row_stride(classes), ceil_div(classes, own.COLUMNS)
    within, around = tiles.whole_vectors(classes, x.element_size())
    guess = _bind(fused_kernels.head_label_logits, device, rows, weight, options)
    steps, unreduced = routes.steps_for(x.device, classes, options), options.reduction == "none"
    count = steps.reduce(rows) if any(wanted) and options.reduction == "mean" else None
    reduce = None if unreduced else steps.reduce(rows)
    new_loss, new_records = routes.allocators(target, options)
    new_stats = dispatch.empty((rows, fused_kernels.STATS.value), torch.float32, x.device)

    def run(
        x: Tensor, weight: Tensor, target: Tensor, bias: None, grad: Tensor | None
    ) -> tuple[Tensor, Gradients]:
        matrix, weight = dense_and_aligned(as_matrix(x)), dense_and_aligned(weight)
        target, loss, kept, stats = (
            target.contiguous().view(-1),
            new_loss(),
            new_records(),
            new_stats(),
        )
        pieces, weight_sum = [], WeightGradient(chunks, target, classes)
        guess(matrix, weight, target, stats)
        for chunk in work:
            own = matrix[chunk.rows]
            powers = own.new_empty((len(own), stride)) if any(wanted) else None
            summaries = stats.new_empty((len(own), tile_count, 2))
            labels = target[chunk.rows]
            operands = own, weight, powers, labels, stats[chunk.rows], summaries
            chunk.powers(*operands)
            chunk.check_shift(summaries, stats)
            chunk.powers_again(*operands)
            if count and chunk is work[0]:  # Only now, so that the GPU already has work.
                count(target, None, kept, None)
            scaled = own.new_empty(own.shape) if for_weight else None
            losses = loss if unreduced else None
            chunk.normalize(summaries, stats, target, kept, losses, grad, powers, own, scaled)
            del summaries, operands
            if powers is not None and scaled is not None:
                weight_sum.add(powers[:, :around], scaled, chunk.add_to_weight)
                del scaled
            if powers is not None and for_x:
                pieces.append(input_gradient(powers[:, :classes], weight, labels, within))
            del powers  # The next chunk takes its memory.
        if reduce:
            reduce(target, None, kept, loss)
        grad_x = x.new_empty(x.shape) if for_x else None
        for piece, chunk in zip(pieces, work, strict=False):
            chunk.scale_rows(piece, stats, grad_x)
        return loss, (grad_x, finished(weight_sum.result(), weight) if for_weight else None, None)

    return run


def _chunk(
    device: Device, own: Any, weight: Tensor, span: slice, options: Options, differentiate: bool
) -> _Chunk:
    """`own` has the architecture's GEMMs."""
    (classes, hidden), first, rows = weight.shape, span.start, span.stop - span.start
    stride, around = row_stride(classes), tiles.whole_vectors(classes, weight.element_size())[1]
    x, powers = (
        torch.empty((rows, n), dtype=weight.dtype, device="meta") for n in (hidden, stride)
    )
    sizes = {"first": first, "STRIDE": stride, "TILES": ceil_div(classes, own.COLUMNS)}
    gemm = partial(own.powers, device, x, weight, stride if differentiate else None)
    return _Chunk(
        span,
        gemm(again=False),
        _bind(fused_kernels.head_check_shift, device, rows, weight, options, **sizes),
        gemm(again=True),
        _bind(fused_kernels.head_normalize, device, rows, weight, options, **sizes),
        own.weight_gradient(device, powers[:, :around], x, add=first > 0),
        _bind(fused_kernels.head_scale_rows, device, rows, weight, options, **sizes),
    )


def _bind(
    kernel: Any, device: Device, rows: int, weight: Tensor, options: Options, **arguments: object
) -> Step:
    """A program takes a row, and a kernel those of the arguments that it names."""
    arguments |= {
        "ignore_index": options.ignore_index,
        "K": weight.shape[1],
        "CLASSES": len(weight),
        "REDUCTION": options.reduction,
        "BLOCK": tiles.FUSED_BLOCK,
    }
    taken = {name: value for name, value in arguments.items() if name in kernel.arg_names}
    return Launch(kernel, (rows,), device, warps=4, **taken).run
