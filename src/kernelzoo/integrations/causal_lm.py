"""The loss of a patched `...ForCausalLM`, which follows transformers' `ForCausalLMLoss`."""

import inspect
import sys
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ..loss.arguments import Options
from ..loss.linear_ops import head_loss
from ..loss.ops import cross_entropy
from ..runtime.dispatch import is_plain_linear


def members(stock: Any, keep_logits: bool) -> dict[str, Any]:
    """Return what the patched class has in place of the members of `stock`."""
    names = list(inspect.signature(stock.forward).parameters)[1:]
    modeling = sys.modules[inspect.unwrap(stock.forward).__module__]
    output_class = modeling.CausalLMOutputWithPast
    # The others ignore the setting, if their config happens to have it.
    capped = modeling.__name__.endswith("gemma2")
    chosen_loss = stock.loss_function.fget
    usual_loss = sys.modules["transformers.loss.loss_utils"].ForCausalLMLoss

    def loss_function(self: Any) -> Any:
        chosen = chosen_loss(self)
        return _loss_of_logits if chosen is usual_loss else chosen

    @wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False), **kwargs)
        kept = given.pop("logits_to_keep", 0)
        if not (
            given.get("labels") is not None
            and self.training
            and isinstance(kept, int)
            and kept == 0
            # False too for a bound copy of this method that has outlived `unpatch`.
            and self.loss_function is _loss_of_logits
            and is_plain_linear(self.lm_head)
        ):
            return stock.forward(self, *args, **kwargs)
        labels, return_dict = given.pop("labels"), given.pop("return_dict", None)
        outputs = self.model(**given, return_dict=True)
        softcap = self.config.final_logit_softcapping if capped else None
        loss = _loss_of_hidden(
            outputs.last_hidden_state, self.lm_head.weight, labels, softcap, given
        )
        others = {name: value for name, value in outputs.items() if name != "last_hidden_state"}
        result = output_class(loss=loss, **others)
        as_dict = self.config.return_dict if return_dict is None else return_dict
        return result if as_dict else result.to_tuple()

    found = {"loss_function": property(loss_function, stock.loss_function.fset)}
    return found if keep_logits else found | {"forward": forward}


def _loss_of_logits(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **for_other_layers: Any,
) -> Tensor:
    target = _target(logits, labels, shift_labels, ignore_index)
    if num_items_in_batch is None:
        return cross_entropy(logits, target, ignore_index=ignore_index)
    total = cross_entropy(logits, target, ignore_index=ignore_index, reduction="sum")
    return total * _share(num_items_in_batch, total.device)


def _loss_of_hidden(
    hidden: Tensor, weight: Tensor, labels: Tensor, softcap: float | None, given: dict[str, Any]
) -> Tensor:
    ignore_index, items = given.get("ignore_index", -100), given.get("num_items_in_batch")
    target = _target(hidden, labels, given.get("shift_labels"), ignore_index)
    options = Options(ignore_index, "mean" if items is None else "sum", 0.0, softcap, 0.0)
    if items is None:
        return head_loss(hidden, weight, target, None, None, options)
    share = _share(items, hidden.device)
    return head_loss(hidden, weight, target, None, share.reshape(()), options) * share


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
