"""`linear_logprobs` in place of the head through which TRL's trainers score tokens."""

import inspect
import sys
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ..loss.logprob_ops import all_statistics
from ..loss.logprobs import Settings
from ..runtime import checks
from ..runtime.fast_paths import warn_once

_MODULE, _NAME = "trl.trainer.utils", "_ChunkedLogProbFunction"
_RESULTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_PARAMETERS = (
    *("ctx", "hidden", "weight", "bias", "targets", "temperature", "chunk_size"),
    *("final_logit_softcapping", "logit_scale", "outputs"),
)
_TOKEN_SETS = ("support_ids", "score_ids")
"""Later releases take these too, and return one more result."""


def patch_trl(enabled: bool = True) -> None:
    """Make TRL's trainers in this process score tokens with `linear_logprobs`, or stop that.

    It needs TRL 1.15 or later, whose SFT, DPO, KTO, GRPO and RLOO trainers share one head.
    """
    checks.flag("enabled", enabled)
    utils: Any = import_module(_MODULE)
    current: Any = getattr(utils, _NAME, None)
    stock = current.stock if isinstance(current, _Head) else current
    names = tuple(inspect.signature(stock.forward).parameters) if stock else ()
    if names not in (_PARAMETERS, _PARAMETERS + _TOKEN_SETS):
        raise RuntimeError(
            f"TRL {sys.modules['trl'].__version__} has no head that kernelzoo knows; expected TRL "
            "1.15 to 1.20. With any other release, use kernelzoo.patch alone"
        )
    setattr(utils, _NAME, _Head(stock, 6 if names != _PARAMETERS else 5) if enabled else stock)


def is_patched() -> bool:
    return isinstance(getattr(sys.modules.get(_MODULE), _NAME, None), _Head)


def has_own_head(model: Any) -> bool:
    """Whether a trainer of TRL has replaced the model's `forward`, perhaps inside accelerate's."""

    def is_trls(function: Any) -> bool:
        return bool(getattr(function, "__globals__", {}).get("__name__", "").startswith("trl."))

    forward = getattr(vars(model).get("forward"), "__func__", None)
    return forward is not None and is_trls(inspect.unwrap(forward, stop=is_trls))


def reads_logits(model: Any) -> bool:
    """Whether TRL's `SFTTrainer` has tagged this model. Before 1.15 it reads the logits."""
    return {"trl", "sft"} <= set(getattr(model, "model_tags", None) or ())


class _Head:
    def __init__(self, stock: Any, results: int) -> None:
        self.stock, self._results = stock, results

    def apply(self, *arguments: Any) -> Any:
        x, weight, bias, target, temperature, _, softcap, scale, outputs, *token_sets = arguments
        if reason := _obstacle(x, weight, scale, outputs, token_sets):
            warn_once(f"TRL runs its own head, since linear_logprobs does not take {reason}")
            return self.stock.apply(*arguments)
        # cap(scale * z) is scale times z under a cap of softcap / scale.
        settings = Settings(temperature / scale, softcap and softcap / scale, -100)
        logprob, entropy, argmax, moments = all_statistics(x, weight, target, bias, settings)
        found = entropy, moments[..., 1], moments[..., 0], argmax == target
        others = [
            own if name in outputs else None for name, own in zip(_RESULTS, found, strict=True)
        ]
        return (logprob, *others, None)[: self._results]


def _obstacle(x: Tensor, weight: Tensor, scale: float, outputs: Any, sets: list[Any]) -> str | None:
    if any(ids is not None for ids in sets):
        return " or ".join(_TOKEN_SETS)
    if hasattr(weight, "ds_id"):
        return "a head that DeepSpeed has partitioned"
    if x.dtype != weight.dtype and not torch.is_autocast_enabled(x.device.type):
        return f"{x.dtype} hidden states with a {weight.dtype} head"
    if unknown := set(outputs) - {"log_probs", *_RESULTS}:
        return f"the outputs {sorted(unknown)}"
    return f"a logit scale of {scale}" if scale <= 0 else None
