"""The losses on DTensors. The rows may be split over ranks, and so may the classes.

No logits travel. Ranks that share a row exchange only its statistics.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime.sharding import Split, rows
from . import statistics
from .arguments import Options

_CLASSES = "classes"


def cross_entropy(
    op: Callable[..., Tensor], logits: Tensor, target: Tensor, weight: Tensor | None, *given: Any
) -> Any:
    options, axes, classes = Options(*given), rows(target, whole=0), logits.shape[-1]
    split = Split((logits, target, weight), (logits, [*axes, _CLASSES]))
    own = split.local(logits, [*axes, _CLASSES])
    label = _own_labels(split, target, classes, own.shape[-1], options)
    own_weight = split.local(weight, [_CLASSES])
    found = statistics.row_statistics(own, label, own_weight, *_statistics_options(options))
    return _loss(split, found, target, split.local(weight), classes, options)


def head_loss(op: Callable[..., Tensor], *arguments: Any) -> Any:
    x, weight, target, bias, expected, early, *given = arguments
    options, axes, classes = Options(*given), rows(target, whole=0), weight.shape[0]
    split = Split(arguments, (weight, [_CLASSES, None]), (x, rows(x)))
    x, weight = split.local(x, rows(x)), split.local(weight, [_CLASSES, None])
    bias = split.local(bias, [_CLASSES])
    if _CLASSES in split.names:
        label = _own_labels(split, target, classes, weight.shape[0], options)
        found = statistics.head_statistics(x, weight, label, bias, *_statistics_options(options))
        return _loss(split, found, target, None, classes, options)
    own, expected = split.local(target, axes), split.local(expected)
    if options.reduction == "none":
        return split.whole(op(x, weight, own, bias, None, early, *options), axes, target.shape)
    share = own.new_ones((), dtype=torch.float32)
    if options.reduction == "mean":
        share = 1 / split.reduced((own != options.ignore_index).sum(), (), ()).to_local().float()
    scale = share.nan_to_num(posinf=0.0)  # With no labels the mean is NaN, and the gradients zero.
    expected = scale if expected is None else expected * scale
    total = op(x, weight, own, bias, expected, early, *options._replace(reduction="sum"))
    return split.reduced(total * scale + 0 * share, (), ())


def logprobs(op: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
    """Only the rows stay split. A head that is split by classes is gathered."""
    x, weight, target, bias, *options = arguments
    split, axes = Split(arguments, (x, rows(x))), rows(target, whole=0)
    own = split.local(x, rows(x)), split.local(weight), split.local(target, axes), split.local(bias)
    *results, moments, early = op(*own, *options)
    whole = [split.whole(result, axes, target.shape) for result in results]
    return *whole, split.whole(moments, [*axes, None], (*target.shape, 2)), early


def _statistics_options(options: Options) -> tuple[float | None, bool]:
    return options.softcap, options.label_smoothing > 0


def _own_labels(split: Split, target: Tensor, classes: int, held: int, options: Options) -> Tensor:
    own = split.local(target, rows(target, whole=0)).long()
    label = own - split.first(_CLASSES, classes, own.device)
    label = torch.where((label >= 0) & (label < held), label, statistics.ELSEWHERE)
    return torch.where(own == options.ignore_index, statistics.IGNORED, label)


def _loss(
    split: Split,
    found: Tensor,
    target: Tensor,
    weight: Tensor | None,
    classes: int,
    options: Options,
) -> Any:
    """Combine this rank's statistics with the others'."""
    axes, shape = rows(target, whole=0), target.shape
    top = split.reduced(found[..., 0].detach(), axes, shape, "max").to_local()
    sums = torch.cat([(found[..., :1] - top[..., None]).exp(), found[..., 1:]], -1)
    powers, picked, weighted = split.reduced(sums, axes, (*shape, 3)).to_local().unbind(-1)
    log_sum = top + powers.log()

    split = split.without(_CLASSES)
    label = split.local(target, axes).long()
    counted, known = label != options.ignore_index, (label >= 0) & (label < classes)
    weights = log_sum.new_ones(classes) if weight is None else weight.double()
    mass = torch.where(known, weights[label.clamp(0, classes - 1)], torch.nan).where(counted, 0)
    losses = mass * (log_sum - picked)
    if share := options.label_smoothing:
        losses = (1 - share) * losses + share / classes * (log_sum * weights.sum() - weighted)
    losses = losses.where(counted, 0)
    penalties = (options.z_loss * log_sum.square()).where(counted, 0)
    if options.reduction == "none":
        return split.whole((losses + penalties).float(), axes, shape)
    totals = torch.stack([losses, penalties, mass, counted.double()]).reshape(4, label.numel())
    loss, penalty, all_mass, count = split.reduced(totals.sum(1), [None], (4,)).to_local()
    if options.reduction == "mean":
        loss, penalty = loss / all_mass, penalty / count
    return split.without(*axes).whole((loss + penalty).float(), (), ())
