"""The plan for `linear_logprobs`, which goes through the head a chunk of the batch at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime import dispatch
from ..runtime.device import Device, describe
from ..runtime.launcher import Launch
from ..runtime.layout import row_count
from . import head, tiles
from .head import Gradients, Wanted
from .launch import Step
from .logprob_kernels import row_logprobs


class Settings(NamedTuple):
    temperature: float
    softcap: float | None
    ignore_index: int


def result_shapes(target: Tensor) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """Of the log-probability, the entropy, the argmax, and the mean logit beside log(sum(p²))."""
    shape = tuple(target.shape)
    return [*[(shape, torch.float32)] * 2, (shape, torch.int64), ((*shape, 2), torch.float32)]


def plan(
    x: Tensor, weight: Tensor, target: Tensor, wanted: Wanted, forward: bool, settings: Settings
) -> Callable[..., tuple[list[Tensor], Gradients]]:
    """Return a function of x, the weight, the target, the bias and the two outputs' gradients.

    It gives the results if `forward`, and the `wanted` gradients. All its tensors are dense.
    """
    (classes, hidden), rows, device = weight.shape, row_count(x), describe(x.device)
    if wanted[1]:
        chunks = tiles.chunks(rows, hidden, classes, x.element_size(), weight_grad=True)
    else:
        chunks = tiles.frozen_chunks(rows, classes, x.element_size())
    maker = partial(_launch, device) if device else _portable
    step_for = partial(maker, gradient=any(wanted), settings=settings)
    in_chunks = head.chunked(x, weight, wanted, False, step_for, chunks, entropy=True)
    allocators = [dispatch.empty(*result, x.device) for result in result_shapes(target)]

    def run(
        x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, *grads: Tensor | None
    ) -> tuple[list[Any], Gradients]:
        results = [new() if forward else None for new in allocators]
        return results, in_chunks(x, weight, target.view(-1), bias, *grads, *results)

    return run


def _launch(
    device: Device, example: Tensor, first: int, gradient: bool, settings: Settings
) -> Step:
    (rows, classes), vector = example.shape, tiles.VECTOR_BYTES // example.element_size()
    warps, stages = tiles.logprobs(classes, vector, gradient)
    return Launch(
        row_logprobs,
        (rows,),
        device,
        warps=warps,
        first=first,
        ignore_index=settings.ignore_index,
        scale=1 / settings.temperature,
        softcap=None if settings.softcap is None else float(settings.softcap),
        GRADIENT=gradient,
        CLASSES=classes,
        STRIDE=example.stride(0),
        VECTOR=vector,
        LANES=32 * warps,
        STAGES=stages,
    ).run


def _portable(example: Tensor, first: int, gradient: bool, settings: Settings) -> Step:
    (rows, classes), (temperature, softcap, ignore_index) = example.shape, settings
    own = slice(first, first + rows)

    def step(logits: Tensor, target: Tensor, grad: Any, grad_entropy: Any, *results: Any) -> None:
        values = logits.double()
        slope = values.new_tensor(1 / temperature)
        if softcap is not None:
            tanh = (values / softcap).tanh()
            values, slope = softcap * tanh, (1 - tanh * tanh) * slope
        logs, label = (values / temperature).log_softmax(1), target[own, None].long()
        counted, known = label != ignore_index, (label >= 0) & (label < classes)
        weights = torch.where(counted, torch.where(known, 1.0, torch.nan), 0).double()
        label, p = label.clamp(0, classes - 1), logs.exp()
        terms = -torch.xlogy(p, p)
        if results[0] is not None:
            logprob = (logs.gather(1, label) * weights).where(counted, 0)
            moments = torch.stack([values.mean(1) / temperature, p.square().sum(1).log()], 1)
            found = logprob, terms.sum(1), values.argmax(1), moments
            for result, part in zip(results, found, strict=True):
                result.view(len(target), -1)[own] = part.view(rows, -1)
        if gradient:
            weights = weights if grad is None else weights * grad.view(-1, 1)[own]
            total = (-p * weights).scatter_add_(1, label, weights).where(counted, 0)
            if grad_entropy is not None:
                total += grad_entropy.view(-1, 1)[own] * (terms - p * terms.sum(1, keepdim=True))
            logits.copy_(total * slope)

    return step
