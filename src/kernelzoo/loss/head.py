"""The plan for `linear_cross_entropy`: the head's GEMMs, a chunk of the batch at a time."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from ..runtime import dispatch
from ..runtime.blas import add_gemm, as_matrix, compact, gemm
from ..runtime.layout import row_count
from ..runtime.sizes import ceil_div
from . import routes, tiles
from .arguments import Options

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


def deferred_gradient(grad_logits: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    classes = weight.shape[0]
    around = tiles.whole_vectors(classes, x.element_size())[1]
    gradient = gemm(grad_logits[:, :around].T, as_matrix(x))
    return gradient if around == classes else gradient[:classes]


def plan(
    x: Tensor, weight: Tensor, target: Tensor, options: Options, wanted: Wanted, defer: bool
) -> Callable[..., tuple[Tensor, Gradients]]:
    """Return a function of x, the weight, target, bias and the loss's gradient (None for 1).

    Each chunk's logits become their gradient, and go into the other gradients before the next
    chunk is begun. With `defer`, the one chunk is returned in place of the weight's gradient.
    """
    (classes, hidden), rows = weight.shape, target.numel()
    for_x, for_weight, for_bias = wanted
    steps = routes.steps_for(x.device, classes, options)
    chunks = tiles.chunks(rows, hidden, classes, x.element_size(), for_weight)
    new_loss, new_records = routes.allocators(target, options)
    differentiate, unreduced = any(wanted) and classes > 0, options.reduction == "none"
    within, around = tiles.whole_vectors(classes, x.element_size())
    stride, work = row_stride(classes), []
    for first, size in zip(accumulate(chunks.sizes, initial=0), chunks.sizes, strict=False):
        example = torch.empty_strided((size, classes), (stride, 1), dtype=x.dtype, device="meta")
        step = steps.both(example, first) if differentiate else steps.forward(example, first)
        new_logits = dispatch.empty((size, stride), x.dtype, x.device)
        work.append((slice(first, first + size), new_logits, step))
    count = steps.reduce(rows) if differentiate and options.reduction == "mean" else None
    reduce = None if unreduced else steps.reduce(rows)

    def run(
        x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, grad: Tensor | None
    ) -> tuple[Tensor, Gradients]:
        matrix, weight, target = as_matrix(x), compact(weight), target.contiguous().view(-1)
        loss, kept = new_loss(), new_records()
        grad_rows, weight_sum = [], _WeightGradient(chunks, target, classes)
        grad_weight = grad_bias = None
        for chunk, new_logits, step in work:
            own, padded = compact(matrix[chunk]), new_logits()
            logits = padded[:, :classes]
            _project(own, weight, bias, target[chunk], logits, within)
            if not differentiate:
                step(logits, target, None, kept, loss if unreduced else None)
            else:
                if count and chunk.start == 0:  # Only now, so that the GPU already has work.
                    count(target, None, kept, None)
                step(logits, target, kept, grad)
                if for_x:
                    grad_rows.append(_input_gradient(logits, weight, target[chunk], within))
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
        if reduce:
            reduce(target, None, kept, loss)
        if for_weight and not defer:
            grad_weight = _finished(weight_sum.result(), weight)
        grad_x = torch.cat(grad_rows) if len(grad_rows) > 1 else next(iter(grad_rows), None)
        return loss, (
            _finished(grad_x, x) if for_x else None,
            grad_weight,
            _finished(grad_bias, bias) if for_bias and bias is not None else None,
        )

    return run


class _WeightGradient:
    """A sum over chunks. In half precision each chunk rounds it once more.

    That shows in the rows of frequent labels, which are the largest and get a term from every
    chunk. So those rows are also added up in fp32, or all rows are where `chunks` says so.
    """

    def __init__(self, chunks: tiles.Chunks, target: Tensor, classes: int) -> None:
        self._chunks, self._target, self._classes = chunks, target, classes
        self._total: Tensor | None = None
        self._frequent: tuple[Tensor, Tensor] | None = None

    def add(self, grad_logits: Tensor, x: Tensor) -> None:
        """`grad_logits` may have columns of padding."""
        classes, wide_rows = self._classes, self._chunks.wide_rows
        if self._total is not None:
            add_gemm(self._total, grad_logits.T, x)
        elif wide_rows == classes:
            self._total = x.new_zeros((grad_logits.shape[1], x.shape[1]), dtype=torch.float32)
            add_gemm(self._total, grad_logits.T, x)
        else:
            self._total = gemm(grad_logits.T, x)
            if wide_rows:
                labels = _most_frequent(self._target, classes, wide_rows)
                self._frequent = labels, x.new_zeros((wide_rows, x.shape[1]), dtype=torch.float32)
        if self._frequent:
            labels, total = self._frequent
            add_gemm(total, grad_logits.index_select(1, labels).T, x)

    def result(self) -> Tensor | None:
        if self._total is None:
            return None
        if self._frequent:
            labels, total = self._frequent
            self._total[labels] = total.to(self._total.dtype)
        return self._total if len(self._total) == self._classes else self._total[: self._classes]


def _most_frequent(target: Tensor, classes: int, count: int) -> Tensor:
    # Keys are distinct, so that ties always break the same way. Ignored labels count for class 0.
    keys = torch.arange(classes, device=target.device)
    keys.index_add_(0, _columns(target, classes), keys.new_full(target.shape, classes))
    return keys.topk(count).indices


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
        columns = _columns(labels, len(weight))
        exact = (x.double() * weight[columns]).sum(1) + (0 if bias is None else bias[columns])
        out.scatter_(1, columns[:, None], exact.float()[:, None])


def _input_gradient(grad_logits: Tensor, weight: Tensor, labels: Tensor, within: int) -> Tensor:
    if within < len(weight):  # The few go first, so that the long sum is rounded only once.
        total = gemm(grad_logits[:, within:], weight[within:])
        add_gemm(total, grad_logits[:, :within], weight[:within])
        return total
    if weight.dtype != torch.float32:
        return gemm(grad_logits, weight)
    # The label's term is by far the largest. Inside the sum it would make every later addition
    # round at its size.
    columns = _columns(labels, len(weight))[:, None]
    label_terms = grad_logits.gather(1, columns)
    others = gemm(grad_logits.scatter_(1, columns, 0), weight)
    grad_logits.scatter_(1, columns, label_terms)
    return others.addcmul_(label_terms, weight[columns[:, 0]])


def row_stride(classes: int) -> int:
    return ceil_div(classes, _ROW_UNIT) * _ROW_UNIT


def _columns(labels: Tensor, classes: int) -> Tensor:
    return labels.clamp(0, classes - 1).long()


def _finished(gradient: Tensor | None, of: Tensor) -> Tensor:
    if gradient is None:  # The batch is empty.
        return of.new_zeros(of.shape)
    return gradient.to(of.dtype) if gradient.dim() == of.dim() else gradient.view(of.shape)
