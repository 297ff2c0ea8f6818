"""transformers' `ForCausalLMLoss` on our kernels, from logits or from the head's input."""

from typing import Any

import torch
from torch import Tensor

from ..loss.arguments import Options
from ..loss.linear_ops import head_loss
from ..loss.ops import cross_entropy
from ..runtime.sharding import is_dtensor


def loss_of_logits(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **for_other_layers: Any,
) -> Tensor:
    target = _target(logits, labels, shift_labels, ignore_index)
    reduction = "mean" if num_items_in_batch is None else "sum"
    loss = _plain(cross_entropy(logits, target, ignore_index=ignore_index, reduction=reduction))
    return loss if num_items_in_batch is None else loss * _share(num_items_in_batch, loss.device)


def loss_of_hidden(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    softcap: float | None,
    /,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **for_other_layers: Any,
) -> Tensor:
    target = _target(hidden, labels, shift_labels, ignore_index)
    if num_items_in_batch is None:
        options = Options(ignore_index, "mean", 0.0, softcap, 0.0)
        return _plain(head_loss(hidden, weight, target, bias, None, options))
    share = _share(num_items_in_batch, hidden.device)
    options = Options(ignore_index, "sum", 0.0, softcap, 0.0)
    return _plain(head_loss(hidden, weight, target, bias, share.reshape(()), options)) * share


def _plain(loss: Any) -> Tensor:
    """A model may add to its loss in place, which a DTensor's local view forbids."""
    result: Tensor = loss.to_local().clone() if is_dtensor(loss) else loss
    return result


def _target(rows: Tensor, labels: Tensor, shifted: Tensor | None, ignore_index: int) -> Tensor:
    """Return for each row the label that it predicts, which is the next position's."""
    if shifted is None:
        shifted = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    if shifted.numel() == rows.shape[:-1].numel():  # If not, the loss says what it expected.
        shifted = shifted.reshape(rows.shape[:-1])
    return shifted.to(rows.device)


def _share(items: Tensor | int, device: torch.device) -> Tensor:
    if isinstance(items, Tensor):
        return items.to(device, torch.float32).reciprocal()
    return torch.full((), items, dtype=torch.float32, device=device).reciprocal()
