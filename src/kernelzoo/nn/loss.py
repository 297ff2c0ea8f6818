"""The loss modules."""

import torch
from torch import Tensor

from ..loss.arguments import Options, check_options
from ..loss.linear_ops import linear_cross_entropy
from ..loss.ops import cross_entropy
from ..runtime import checks


class _Loss(torch.nn.Module):
    def __init__(
        self,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
    ) -> None:
        super().__init__()
        check_options(Options(ignore_index, reduction, label_smoothing, softcap, z_loss))
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.softcap = softcap
        self.z_loss = z_loss

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in Options._fields)


class CrossEntropyLoss(_Loss):
    """`kernelzoo.cross_entropy`. The classes are on the last axis, where torch has the second."""

    weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        inplace_backward: bool = False,
    ) -> None:
        super().__init__(
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            softcap=softcap,
            z_loss=z_loss,
        )
        if weight is not None:
            checks.float_tensors(weight=weight)
        checks.flag("inplace_backward", inplace_backward)
        self.register_buffer("weight", weight)
        self.inplace_backward = inplace_backward

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            logits,
            target,
            weight=self.weight,
            inplace_backward=self.inplace_backward,
            **{name: getattr(self, name) for name in Options._fields},
        )


class LinearCrossEntropyLoss(_Loss):
    """`kernelzoo.linear_cross_entropy`. The head stays the model's, so it can be tied or frozen."""

    def forward(
        self, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        options = {name: getattr(self, name) for name in Options._fields}
        return linear_cross_entropy(x, weight, target, bias=bias, **options)
