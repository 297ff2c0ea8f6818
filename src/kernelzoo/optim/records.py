"""What an optimizer hands to the code that updates its tensors."""

from typing import NamedTuple

from torch import Tensor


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
