"""What the losses compute."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    wide = torch.promote_types(logits.dtype, torch.float32)
    logits = logits.to(wide).reshape(target.numel(), logits.shape[-1])
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    labels = target.flatten().long()
    loss = F.cross_entropy(
        logits,
        labels,
        None if weight is None else weight.to(wide),
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    if z_loss:
        counted = labels != ignore_index
        penalty = z_loss * logits.logsumexp(-1).square() * counted
        if reduction != "none":
            penalty = penalty.sum() / (counted.sum().clamp(min=1) if reduction == "mean" else 1)
        loss = loss + penalty
    return loss.view(target.shape) if reduction == "none" else loss


def linear_cross_entropy(
    x: Tensor, weight: Tensor, target: Tensor, *, bias: Tensor | None = None, **options: Any
) -> Tensor:
    return cross_entropy(F.linear(x, weight, bias), target, **options)


def linear_logprobs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> tuple[Tensor, Tensor, Tensor]:
    logits = F.linear(x, weight, bias).to(torch.promote_types(x.dtype, torch.float32))
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    logs, counted = (logits / temperature).log_softmax(-1), target != ignore_index
    picked = logs.gather(-1, target.long().where(counted, 0)[..., None])[..., 0]
    return picked.where(counted, 0), -(logs.exp() * logs).sum(-1), logits.argmax(-1)
