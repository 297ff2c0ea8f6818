"""AdamW in plain PyTorch, for CPU tensors."""

import torch
from torch import Tensor

from .records import Settings, Slot


def update(slot: Slot, stored: Tensor, settings: Settings, maximize: bool) -> None:
    """`stored` is the gradient, which a GradScaler leaves scaled."""
    lr, beta1, beta2, eps, weight_decay, grad_scale, found_inf = settings
    if found_inf is not None and found_inf.item():
        return
    step, grad = slot.step.add_(1).item(), stored.float()
    if grad_scale is not None:
        grad = grad / grad_scale.item()
        stored.copy_(grad)
    # For an fp32 tensor, `float` and the copy back both do nothing.
    mean = slot.exp_avg.float().lerp_(-grad if maximize else grad, 1 - beta1)
    square = slot.exp_avg_sq.float().lerp_(grad * grad, 1 - beta2)
    slot.exp_avg.copy_(mean)
    slot.exp_avg_sq.copy_(square)
    if slot.max_exp_avg_sq is not None:
        square = torch.maximum(square, slot.max_exp_avg_sq.float())
        slot.max_exp_avg_sq.copy_(square)
    root = square.sqrt().mul_((1 - beta2**step) ** -0.5).add_(eps)
    param = slot.param.float()
    param.sub_(param, alpha=float(lr) * weight_decay)
    slot.param.copy_(param.addcdiv_(mean, root, value=-float(lr) / (1 - beta1**step)))
