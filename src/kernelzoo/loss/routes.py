"""Plans for the losses: their buffers, and the order of their steps on either kind of device."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..runtime import dispatch, layout
from ..runtime.device import describe
from . import launch, portable, records
from .arguments import Options


def loss_shape(target: Tensor, options: Options) -> tuple[int, ...]:
    return tuple(target.shape) if options.reduction == "none" else ()


def forward(
    logits: Tensor, target: Tensor, options: Options
) -> Callable[..., tuple[Tensor, Tensor]]:
    """Return a function from the logits, target and class weights to the loss and records."""
    steps, rows = steps_for(logits.device, logits.shape[-1], options), target.numel()
    new_loss, new_records = allocators(target, options)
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
    write = steps_for(logits.device, classes, options).backward(logits, out_stride)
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


def rescale(gradient: Tensor) -> Callable[..., Tensor]:
    """Return `portable.rescaled`, for a dense gradient that may be overwritten."""
    if (device := describe(gradient.device)) is None:
        return lambda gradient, grad, expected=None: portable.rescaled(gradient, grad, expected)
    multiply = launch.rescale(device, gradient.numel())

    def run(gradient: Tensor, grad: Tensor, expected: Tensor | None = None) -> Tensor:
        multiply(gradient, grad, expected)
        return gradient

    return run


def steps_for(where: torch.device, classes: int, options: Options) -> launch.Steps | portable.Steps:
    device = describe(where)
    return launch.Steps(device, classes, options) if device else portable.Steps(classes, options)


def allocators(target: Tensor, options: Options) -> tuple[Callable[[], Tensor], ...]:
    return (
        dispatch.empty(loss_shape(target, options), torch.float32, target.device),
        dispatch.empty(records.shape(target.numel()), torch.float64, target.device),
    )
