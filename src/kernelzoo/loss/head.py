"""The plan for `linear_cross_entropy`: the head's GEMMs, a chunk of the batch at a time."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from ..runtime import dispatch
from ..runtime.blas import as_matrix, compact, gemm
from ..runtime.layout import row_count
from ..runtime.sizes import ceil_div
from . import routes, tiles
from .arguments import Options
from .head_gradients import WeightGradient, finished, input_gradient, label_columns
from .launch import Step

Wanted = tuple[bool, bool, bool]
"""Which of x, the weight and the bias need a gradient."""
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]

_ROW_UNIT = 64  # Rows of logits start on whole cache lines, which cuBLAS's fast kernels need.


def deferred_shape(x: Tensor, weight: Tensor) -> tuple[int, int] | None:
    """For a batch of one chunk, return the shape of its logits with their padding.

    For a large head their gradient is smaller than the weight's, so it is kept and scaled.
    """
    (classes, hidden), rows = weight.shape, row_count(x)
    if classes > 0 and 0 < rows <= tiles.chunk_rows(hidden, classes, x.element_size()):
        return rows, row_stride(classes)
    return None


def fake_gradients(x: Tensor, weight: Tensor, wanted: Wanted) -> tuple[Tensor | None, ...]:
    shapes = zip((x.shape, weight.shape, weight.shape[:1]), wanted, strict=True)
    return tuple(x.new_empty(shape) if asked else None for shape, asked in shapes)


def deferred_gradient(grad_logits: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    classes = weight.shape[0]
    around = tiles.whole_vectors(classes, x.element_size())[1]
    gradient = gemm(grad_logits[:, :around].T, as_matrix(x))
    return gradient if around == classes else gradient[:classes]


def plan(
    x: Tensor, weight: Tensor, target: Tensor, options: Options, wanted: Wanted, defer: bool
) -> Callable[..., tuple[Tensor, Gradients]]:
    """Return a function of x, the weight, target, bias and the loss's gradient (None for 1)."""
    classes, rows = len(weight), target.numel()
    steps = routes.steps_for(x.device, classes, options)
    new_loss, new_records = routes.allocators(target, options)
    differentiate, unreduced = any(wanted) and classes > 0, options.reduction == "none"
    count = steps.reduce(rows) if differentiate and options.reduction == "mean" else None
    reduce = None if unreduced else steps.reduce(rows)

    def step_for(example: Tensor, first: int) -> Step:
        kernel = steps.both(example, first) if differentiate else steps.forward(example, first)

        def step(
            logits: Tensor, target: Tensor, kept: Tensor, grad: Tensor | None, loss: Tensor
        ) -> None:
            if not differentiate:
                kernel(logits, target, None, kept, loss if unreduced else None)
                return
            if count and first == 0:  # Only now, so that the GPU already has work.
                count(target, None, kept, None)
            kernel(logits, target, kept, grad)

        return step

    in_chunks = chunked(x, weight, wanted, defer, step_for)

    def run(
        x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, grad: Tensor | None
    ) -> tuple[Tensor, Gradients]:
        target, loss, kept = target.contiguous().view(-1), new_loss(), new_records()
        gradients = in_chunks(x, weight, target, bias, kept, grad, loss)
        if reduce:
            reduce(target, None, kept, loss)
        return loss, gradients

    return run


def chunked(
    x: Tensor,
    weight: Tensor,
    wanted: Wanted,
    defer: bool,
    step_for: Callable[[Tensor, int], Step],
    chunks: tiles.Chunks | None = None,
    entropy: bool = False,
) -> Callable[..., Gradients]:
    """Return a function of x, the weight, a flat target, the bias, and more tensors for the steps.

    `step_for` makes a chunk's step from an example of its logits and its first row. The step gets
    the logits, the target and those other tensors. If gradients are wanted, it turns the logits
    into theirs, which go into the other gradients before the next chunk is begun. With `defer`,
    the one chunk is returned in place of the weight's gradient. `entropy` says that the step takes
    the rows' entropies.
    """
    (classes, hidden), (for_x, for_weight, for_bias) = weight.shape, wanted
    chunks = chunks or tiles.chunks(row_count(x), hidden, classes, x.element_size(), for_weight)
    within, around = tiles.whole_vectors(classes, x.element_size())
    stride, work = row_stride(classes), []
    for first, size in zip(accumulate(chunks.sizes, initial=0), chunks.sizes, strict=False):
        example = torch.empty_strided((size, classes), (stride, 1), dtype=x.dtype, device="meta")
        new_logits = dispatch.empty((size, stride), x.dtype, x.device)
        work.append((slice(first, first + size), new_logits, step_for(example, first)))

    def run(
        x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, *others: Tensor | None
    ) -> Gradients:
        matrix, weight = as_matrix(x), compact(weight)
        grad_rows, weight_sum = [], WeightGradient(chunks, target, classes)
        grad_weight = grad_bias = None
        for chunk, new_logits, step in work:
            own, padded = compact(matrix[chunk]), new_logits()
            logits = padded[:, :classes]
            _project(own, weight, bias, target[chunk], logits, within)
            if entropy and x.dtype == torch.float32:  # That magnifies the largest logit's error.
                top, columns = logits.max(1, keepdim=True)
                exact = _exact_logits(own, weight, bias, columns[:, 0])
                torch.where(logits == top, exact, logits, out=logits)
            step(logits, target, *others)
            if classes:
                if for_x:
                    grad_rows.append(input_gradient(logits, weight, target[chunk], within))
                if defer or (for_weight and around > classes):
                    padded[:, classes:] = 0
                if defer:
                    grad_weight = padded
                elif for_weight:
                    weight_sum.add(padded[:, :around], own)
                if for_bias:
                    part = logits.sum(0, dtype=torch.float32)
                    grad_bias = part if grad_bias is None else grad_bias.add_(part)
            del logits, padded  # The next chunk takes their memory.
        if for_weight and not defer:
            grad_weight = finished(weight_sum.result(), weight)
        grad_x = torch.cat(grad_rows) if len(grad_rows) > 1 else next(iter(grad_rows), None)
        return (
            finished(grad_x, x) if for_x else None,
            grad_weight,
            finished(grad_bias, bias) if for_bias and bias is not None else None,
        )

    return run


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        gemm(x, weight.T, out)
    else:
        torch.addmm(bias, x, weight.T, out=out)


def _project(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, out: Tensor, within: int
) -> None:
    if within == len(weight):
        _linear(x, weight, bias, out)
    else:
        for part in slice(within), slice(within, None):
            _linear(x, weight[part], None if bias is None else bias[part], out[:, part])
    if x.dtype == torch.float32 and len(weight):
        # The label's logit goes into the loss whole, and fp32 is fine enough to show its error.
        columns = label_columns(labels, len(weight))
        out.scatter_(1, columns[:, None], _exact_logits(x, weight, bias, columns))


def _exact_logits(x: Tensor, weight: Tensor, bias: Tensor | None, columns: Tensor) -> Tensor:
    exact = (x.double() * weight[columns]).sum(1) + (0 if bias is None else bias[columns])
    return exact.float()[:, None]


def row_stride(classes: int) -> int:
    return ceil_div(classes, _ROW_UNIT) * _ROW_UNIT
