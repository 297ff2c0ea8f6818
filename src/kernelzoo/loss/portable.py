"""The steps of the losses in plain PyTorch, for CPU tensors. `launch.py` says what each takes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..runtime.blas import as_matrix
from .arguments import Options

_WIDENED_AT_ONCE = 1 << 18


class LabelError(ValueError, IndexError):
    """A label is out of range. torch's own loss raises an `IndexError`."""


@dataclass(frozen=True)
class Steps:
    classes: int
    options: Options

    def forward(self, logits: Tensor, first: int = 0) -> Callable[..., None]:
        return partial(self._forward, first)

    def reduce(self, rows: int) -> Callable[..., None]:
        return self._reduce

    def backward(self, logits: Tensor, out_stride: int) -> Callable[..., None]:
        return partial(self._backward, 0)

    def both(self, logits: Tensor, first: int) -> Callable[..., None]:
        def run(logits: Tensor, target: Tensor, records: Tensor, grad: Tensor | None) -> None:
            self._forward(first, logits, target, None, records, None)
            self._backward(first, logits, target, None, records, grad, logits)

        return run

    def statistics(self, logits: Tensor, first: int = 0) -> Callable[..., None]:
        def run(logits: Tensor, label: Tensor, weight: Tensor | None, statistics: Tensor) -> None:
            for _, rows, values in self._blocks(logits, first):
                own = label.flatten()[rows, None]
                picked = values.where(self._one_hot(own), 0).sum(1)
                weighted = values.new_zeros(len(values))
                if self.options.label_smoothing:
                    weighted = values @ self._weights(weight, values)
                found = torch.stack([values.logsumexp(1), picked, weighted], 1)
                as_matrix(statistics)[rows] = found.where(own != self.options.ignore_index, 0)

        return run

    def statistics_backward(self, logits: Tensor, first: int = 0) -> Callable[..., None]:
        def run(logits: Tensor, label: Tensor, weight: Tensor | None, *others: Tensor) -> None:
            statistics, grad, out = map(as_matrix, others)
            for local, rows, values in self._blocks(logits, first):
                own, log_sum = label.flatten()[rows, None], statistics[rows, :1]
                on_sum, on_label, on_class = grad[rows].split(1, 1)
                gradient = (values - log_sum.nan_to_num(torch.nan, neginf=0)).exp_().mul_(on_sum)
                gradient += on_label * self._one_hot(own)
                if self.options.label_smoothing:
                    gradient += on_class * self._weights(weight, values)
                if softcap := self.options.softcap:
                    gradient *= 1 - (values / softcap).square_()
                out[local] = gradient.where(own != self.options.ignore_index, 0)

        return run

    def _one_hot(self, labels: Tensor) -> Tensor:
        return torch.arange(self.classes, device=labels.device) == labels

    def _forward(
        self,
        first: int,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        records: Tensor,
        losses: Tensor | None,
    ) -> None:
        weight, share = self._weights(weight, records), self.options.label_smoothing
        for _, rows, values in self._blocks(logits, first):
            label, counted = self._labels(target.flatten()[rows])
            if self.classes:
                top = values.amax(1)
                values -= top[:, None]
                total = values.exp().sum(1)
                mass = weight[label]
                loss = mass * (total.log() - values.gather(1, label[:, None])[:, 0])
                if share:
                    spread = total.log() * weight.sum() - values @ weight
                    loss = (1 - share) * loss + share / self.classes * spread
                    mass = (1 - share) * mass + share * weight.mean()
                records[1:][rows] = torch.stack([top, total.log(), mass / total, loss], 1)
            own = records[1:][rows].masked_fill_(~counted[:, None], 0)
            if losses is not None:
                losses.view(-1)[rows] = own[:, 3] + self._penalties(own)

    def _reduce(
        self, target: Tensor, weight: Tensor | None, records: Tensor, loss: Tensor | None
    ) -> None:
        label, counted = self._labels(target.flatten())
        count = counted.sum(dtype=records.dtype)
        records[0] = 1 / count
        if weight is not None:
            records[0, 0] = 1 / (weight[label] * counted).sum(dtype=records.dtype)
        if loss is not None:
            per_weight, per_row = records[0, :2] if self.options.reduction == "mean" else (1, 1)
            penalty = self._penalties(records[1:]).sum()
            loss.copy_(records[1:, 3].sum() * per_weight + penalty * per_row)

    def _backward(
        self,
        first: int,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        records: Tensor,
        grad: Tensor | None,
        out: Tensor,
    ) -> None:
        _, reduction, share, softcap, z_loss = self.options
        weight = self._weights(weight, records)
        grad = records.new_ones(()) if grad is None else grad.double()
        per_weight, per_row = records[0, :2] if reduction == "mean" else (1, 1)
        for local, rows, values in self._blocks(logits, first) if self.classes else ():
            label, counted = self._labels(target.flatten()[rows])
            top, log_total, slope, _ = records[1:][rows].split(1, 1)
            own = grad.flatten()[rows, None] if reduction == "none" else grad
            scale = own * per_weight
            on_power = (
                scale * slope + own * per_row * 2 * z_loss * (top + log_total) / log_total.exp()
            )
            gradient = (values - top).exp_().mul_(on_power)
            gradient.scatter_add_(1, label[:, None], scale * (share - 1) * weight[label, None])
            if share:
                gradient -= scale * (share / self.classes) * weight
            if softcap:
                gradient *= 1 - (values / softcap).square_()
            as_matrix(out)[local] = gradient.masked_fill_(~counted[:, None], 0)

    def _blocks(self, logits: Tensor, first: int) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yield a few rows at a time: their places here and in the batch, and an fp64 copy."""
        matrix, softcap = as_matrix(logits.detach()), self.options.softcap
        step = max(1, _WIDENED_AT_ONCE // max(self.classes, 1))
        for start in range(0, len(matrix), step):
            end = min(start + step, len(matrix))
            values = matrix[start:end].double()
            if softcap:
                values.div_(softcap).tanh_().mul_(softcap)
            yield slice(start, end), slice(first + start, first + end), values

    def _labels(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return labels that are safe to index with, and which of them count."""
        counted = target != self.options.ignore_index
        unknown = counted & ((target < 0) | (target >= self.classes))
        if not target.is_meta and unknown.any():
            raise LabelError(
                f"target holds the label {target[unknown][0]}; expected 0 to {self.classes - 1}, "
                f"or the ignore_index {self.options.ignore_index}"
            )
        return (target * counted).long(), counted

    def _weights(self, weight: Tensor | None, like: Tensor) -> Tensor:
        return like.new_ones(self.classes) if weight is None else weight.double()

    def _penalties(self, records: Tensor) -> Tensor:
        if not self.options.z_loss:
            return records.new_zeros(())
        return self.options.z_loss * (records[:, 0] + records[:, 1]).square()


def rescaled(gradient: Tensor, grad: Tensor, expected: Tensor | None) -> Tensor:
    ratio = grad if expected is None else torch.where(grad == expected, 1.0, grad / expected)
    return (gradient.float() * ratio).to(gradient.dtype)
