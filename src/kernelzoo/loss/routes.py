"""Plans for the losses: their buffers, and the order of their steps on either kind of device."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from ..runtime import dispatch, layout
from ..runtime.blas import add_product, as_matrix, compact, product
from ..runtime.device import describe
from ..runtime.sizes import ceil_div
from . import launch, portable, records, tiles
from .arguments import Options

Wanted = tuple[bool, bool, bool]
"""Which of x, the weight and the bias need a gradient."""
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]

_ROW_UNIT = 64  # Rows of logits start on whole cache lines, which cuBLAS's fast kernels need.


def loss_shape(target: Tensor, options: Options) -> tuple[int, ...]:
    return tuple(target.shape) if options.reduction == "none" else ()


def forward(
    logits: Tensor, target: Tensor, options: Options
) -> Callable[..., tuple[Tensor, Tensor]]:
    """Return a function from the logits, target and class weights to the loss and records."""
    steps, rows = _steps(logits.device, logits.shape[-1], options), target.numel()
    new_loss, new_records = _allocators(target, options)
    scan = steps.forward(logits)
    reduce = None if options.reduction == "none" else steps.reduce(rows)

    def run(logits: Tensor, target: Tensor, weight: Tensor | None = None) -> tuple[Tensor, Tensor]:
        target, weight = target.contiguous(), weight if weight is None else weight.contiguous()
        loss, kept = new_loss(), new_records()
        scan(logits, target, weight, kept, None if reduce else loss)
        if reduce:
            reduce(target, weight, kept, loss)
        return loss, kept

    return layout.with_dense_rows(run, logits)


def backward(logits: Tensor, options: Options, overwrite: bool) -> Callable[..., Tensor]:
    """Return a function of the logits, target, records, loss's gradient and class weights."""
    classes = logits.shape[-1]
    copied = layout.row_stride(logits) is None
    overwrite = copied or (overwrite and not layout.overlaps_itself(logits))
    out_stride = layout.dense_row_stride(logits) if overwrite else classes
    write = _steps(logits.device, classes, options).backward(logits, out_stride)
    new_out = Tensor.detach if overwrite else layout.allocator(logits, logits.dtype)

    def run(
        logits: Tensor, target: Tensor, kept: Tensor, grad: Tensor, weight: Tensor | None = None
    ) -> Tensor:
        out, weight = new_out(logits), weight if weight is None else weight.contiguous()
        write(logits, target.contiguous(), weight, kept.contiguous(), grad.contiguous(), out)
        if overwrite:
            dispatch.mark_written((out,))
        return out

    return layout.with_dense_rows(run, logits)


def head(
    x: Tensor, weight: Tensor, target: Tensor, options: Options, wanted: Wanted
) -> Callable[..., tuple[Tensor, Gradients]]:
    """Return a function of x, the weight, target, bias and the loss's gradient (None for 1).

    It takes the batch in pieces. Each piece's logits become their gradient, and go into the other
    gradients before the next piece is begun.
    """
    (classes, hidden), rows = weight.shape, target.numel()
    for_x, for_weight, for_bias = wanted
    steps = _steps(x.device, classes, options)
    pieces = tiles.pieces(rows, hidden, classes, x.element_size(), for_weight)
    new_loss, new_records = _allocators(target, options)
    differentiate, unreduced = any(wanted) and classes > 0, options.reduction == "none"
    stride, work = ceil_div(classes, _ROW_UNIT) * _ROW_UNIT, []
    for first, size in zip(accumulate(pieces.sizes, initial=0), pieces.sizes, strict=False):
        example = torch.empty_strided((size, classes), (stride, 1), dtype=x.dtype, device="meta")
        step = steps.both(example, first) if differentiate else steps.forward(example, first)
        new_logits = dispatch.empty((size, classes), x.dtype, x.device, (stride, 1))
        work.append((slice(first, first + size), new_logits, step))
    count = steps.reduce(rows) if differentiate and options.reduction == "mean" else None
    reduce = None if unreduced else steps.reduce(rows)

    def run(
        x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, grad: Tensor | None
    ) -> tuple[Tensor, Gradients]:
        matrix, weight, target = as_matrix(x), compact(weight), target.contiguous()
        loss, kept = new_loss(), new_records()
        grad_rows, grad_weight, grad_bias = [], None, None
        if pieces.wide_sum:
            grad_weight = weight.new_zeros(weight.shape, dtype=torch.float32)
        for piece, new_logits, step in work:
            own, logits = compact(matrix[piece]), new_logits()
            if bias is None:
                product(own, weight.T, logits)
            else:
                torch.addmm(bias, own, weight.T, out=logits)
            if count and piece.start == 0:  # Only now, so that the GPU already has work.
                count(target, None, kept, None)
            if differentiate:
                step(logits, target, kept, grad)
            else:
                step(logits, target, None, kept, loss if unreduced else None)
            if for_x and classes:
                grad_rows.append(_input_gradient(logits, weight, target.view(-1)[piece]))
            if grad_weight is not None:
                add_product(grad_weight, logits.T, own)
            elif for_weight:
                grad_weight = product(logits.T, own)
            if for_bias:
                part = logits.sum(0, dtype=torch.float32)
                grad_bias = part if grad_bias is None else grad_bias.add_(part)
            del logits  # The next piece takes its memory.
        if reduce:
            reduce(target, None, kept, loss)
        grad_x = torch.cat(grad_rows) if len(grad_rows) > 1 else next(iter(grad_rows), None)
        return loss, (
            _finished(grad_x, x) if for_x else None,
            _finished(grad_weight, weight) if for_weight else None,
            _finished(grad_bias, bias) if for_bias and bias is not None else None,
        )

    return run


def rescale(gradient: Tensor) -> Callable[..., Tensor]:
    """Return `portable.rescaled`, for a dense gradient that may be overwritten."""
    if (device := describe(gradient.device)) is None:
        return lambda gradient, grad, expected=None: portable.rescaled(gradient, grad, expected)
    multiply = launch.rescale(device, gradient.numel())

    def run(gradient: Tensor, grad: Tensor, expected: Tensor | None = None) -> Tensor:
        multiply(gradient, grad, expected)
        return gradient

    return run


def _input_gradient(grad_logits: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    if weight.dtype != torch.float32:
        return product(grad_logits, weight)
    # The label's term is by far the largest. Inside the sum it would make every later addition
    # round at its size, which fp32 is fine enough to show.
    column = labels.clamp(0, len(weight) - 1).long()[:, None]
    largest = grad_logits.gather(1, column)
    others = product(grad_logits.scatter_(1, column, 0), weight)
    grad_logits.scatter_(1, column, largest)
    return others.addcmul_(largest, weight[column[:, 0]])


def _finished(gradient: Tensor | None, of: Tensor) -> Tensor:
    """An empty batch has made no gradient."""
    if gradient is None:
        return of.new_zeros(of.shape)
    return gradient.to(of.dtype) if gradient.dim() == of.dim() else gradient.view(of.shape)


def _steps(where: torch.device, classes: int, options: Options) -> launch.Steps | portable.Steps:
    device = describe(where)
    return launch.Steps(device, classes, options) if device else portable.Steps(classes, options)


def _allocators(target: Tensor, options: Options) -> tuple[Callable[[], Tensor], ...]:
    return (
        dispatch.empty(loss_shape(target, options), torch.float32, target.device),
        dispatch.empty(records.shape(target.numel()), torch.float64, target.device),
    )
