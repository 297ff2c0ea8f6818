"""From the gradient of a chunk's logits to those of x and the weight, by cuBLAS."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..runtime.blas import add_gemm, gemm
from . import tiles


class WeightGradient:
    """A sum over chunks. In half precision each chunk rounds it once more.

    That shows in the rows of frequent labels, which are the largest and get a term from every
    chunk. So those rows are also added up in fp32, or all rows are where `chunks` says so.
    """

    def __init__(self, chunks: tiles.Chunks, target: Tensor, classes: int) -> None:
        self._chunks, self._target, self._classes = chunks, target, classes
        self._total: Tensor | None = None
        self._frequent: tuple[Tensor, Tensor] | None = None

    def add(
        self, grad_logits: Tensor, x: Tensor, kernel: Callable[..., None] | None = None
    ) -> None:
        """`grad_logits` may have columns of padding.

        A `kernel` takes those two and a half-precision total, and writes or adds to it.
        """
        classes, wide_rows = self._classes, self._chunks.wide_rows
        first, shape = self._total is None, (grad_logits.shape[1], x.shape[1])
        if self._total is None:
            wide = wide_rows == classes
            self._total = x.new_zeros(shape, dtype=torch.float32) if wide else x.new_empty(shape)
        if wide_rows == classes or not (first or kernel):
            add_gemm(self._total, grad_logits.T, x)
        elif kernel:
            kernel(grad_logits, x, self._total)
        else:
            gemm(grad_logits.T, x, self._total)
        if first and 0 < wide_rows < classes:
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
    keys.index_add_(0, label_columns(target, classes), keys.new_full(target.shape, classes))
    return keys.topk(count, sorted=False).indices


def input_gradient(grad_logits: Tensor, weight: Tensor, labels: Tensor, within: int) -> Tensor:
    if within < len(weight):  # The few go first, so that the long sum is rounded only once.
        total = gemm(grad_logits[:, within:], weight[within:])
        add_gemm(total, grad_logits[:, :within], weight[:within])
        return total
    if weight.dtype != torch.float32:
        return gemm(grad_logits, weight)
    # The label's term is by far the largest. Inside the sum it would make every later addition
    # round at its size.
    columns = label_columns(labels, len(weight))[:, None]
    label_terms = grad_logits.gather(1, columns)
    others = gemm(grad_logits.scatter_(1, columns, 0), weight)
    grad_logits.scatter_(1, columns, label_terms)
    return others.addcmul_(label_terms, weight[columns[:, 0]])


def label_columns(labels: Tensor, classes: int) -> Tensor:
    return labels.clamp(0, classes - 1).long()


def finished(gradient: Tensor | None, of: Tensor) -> Tensor:
    if gradient is None:  # The batch is empty.
        return of.new_zeros(of.shape)
    return gradient.to(of.dtype) if gradient.dim() == of.dim() else gradient.view(of.shape)
