"""What an optimizer hands to the code that updates its tensors."""

from typing import NamedTuple

from torch import Tensor

NUMBERS = ("lr", "rate1", "rate2", "weight_decay", "eps")


class Slot(NamedTuple):
    """A parameter with its state. For the kernels, all but `step` are dense and laid out alike."""

    param: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    max_exp_avg_sq: Tensor | None
    step: Tensor


class Settings(NamedTuple):
    """The numbers of one step. The last two come from a `GradScaler`."""

    lr: float | Tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    grad_scale: Tensor | None
    found_inf: Tensor | None

    def numbers(self) -> tuple[float, ...]:
        """The kernels' `NUMBERS`. A tensor `lr` reaches them as a pointer instead."""
        lr = 0.0 if isinstance(self.lr, Tensor) else self.lr
        return lr, 1 - self.beta1, 1 - self.beta2, self.weight_decay, self.eps
