"""The options of both losses, and the checks of their arguments."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.dispatch import may_autocast

_LABELS = (torch.int64, torch.int32)


class Options(NamedTuple):
    ignore_index: int
    reduction: str
    label_smoothing: float
    softcap: float | None
    z_loss: float


OPTIONS_SCHEMA = (
    "SymInt ignore_index, str reduction, float label_smoothing, float? softcap, float z_loss"
)
"""`Options`, as the custom ops take them."""


def check_options(options: Options) -> None:
    ignore_index, reduction, label_smoothing, softcap, z_loss = options
    checks.integer("ignore_index", ignore_index)
    if not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"ignore_index is {ignore_index}; expected one that fits in 64 bits")
    checks.choice("reduction", reduction, ("mean", "sum", "none"))
    checks.number("label_smoothing", label_smoothing, minimum=0)
    if label_smoothing > 1:
        raise ValueError(f"label_smoothing is {label_smoothing}; expected a number from 0 to 1")
    if softcap is not None:
        checks.number("softcap", softcap)
        if softcap <= 0:
            raise ValueError(f"softcap is {softcap}; expected a positive number, or None")
    checks.number("z_loss", z_loss, minimum=0)


def check_logits(logits: Tensor, target: Tensor, weight: Tensor | None, options: Options) -> None:
    _check_tensors("logits", logits, target, **({} if weight is None else {"weight": weight}))
    if weight is not None:
        checks.shape("weight", weight, logits.shape[-1:], "the last axis of logits")
    check_options(options)


def _check_head_types(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None) -> None:
    _check_tensors("x", x, target, weight=weight, **({} if bias is None else {"bias": bias}))


def autocast_head(
    x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return x, the weight and the bias as autocast would give them to a linear layer."""
    if may_autocast():
        _check_head_types(x, weight, target, bias)
        if not x.is_meta and torch.is_autocast_enabled(x.device.type):
            dtype = torch.get_autocast_dtype(x.device.type)
            return x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    return x, weight, bias


def check_head(
    x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, options: Options
) -> None:
    _check_head_types(x, weight, target, bias)
    if weight.dim() != 2:
        raise ValueError(f"weight has shape {list(weight.shape)}; expected two axes")
    checks.shape("weight", weight, (weight.shape[0], x.shape[-1]), "ending like x")
    checks.dtype("weight", weight, x.dtype, "like x (they may differ under autocast)")
    if bias is not None:
        checks.shape("bias", bias, weight.shape[:1], "one for each row of weight")
        checks.dtype("bias", bias, x.dtype, "like x (they may differ under autocast)")
    check_options(options)


def _check_tensors(name: str, rows: Tensor, target: Tensor, **floats: Tensor) -> None:
    typed = {n: (t, checks.FLOATS) for n, t in {name: rows, **floats}.items()}
    checks.typed_tensors({**typed, "target": (target, _LABELS)})
    checks.has_axis(name, rows)
    checks.shape("target", target, rows.shape[:-1], f"{name} without its last axis")
