"""`patch`: put our kernels into one model instance, wherever a probe shows that they fit."""

from collections.abc import Hashable
from typing import Any

from torch.nn import Module, ModuleList

from ..runtime import checks
from . import compressed, fp8_linears
from .classes import PARTS, has_foreign_forward, patched_class, replace, unpatch
from .probing import Mismatch, attempt, isolated, likeness
from .report import Patch, warn_of

_OUR_PACKAGE = __name__.removesuffix("integrations.patching")


def patch(
    model: Module,
    *,
    norm: bool = True,
    mlp: bool = True,
    rope: bool = True,
    loss: bool = True,
    experts: bool = True,
    fp8: bool = True,
    keep_logits: bool = False,
) -> Patch:
    """Switch a transformers model to our kernels, in place, and report what was left and why.

    A module is replaced only if its own `forward` computes what ours does on small test inputs.
    `model` may be wrapped, sharded or on the meta device. A second call replaces the first one's
    choices. With `loss`, a training step that is given labels returns no logits, unless
    `keep_logits` asks for them. `fp8` is for the linear layers of an FP8 checkpoint.
    """
    parts = {"norm": norm, "mlp": mlp, "rope": rope, "loss": loss, "experts": experts, "fp8": fp8}
    for name, value in (parts | {"keep_logits": keep_logits}).items():
        checks.flag(name, value)
    parts["layer"] = norm  # It fuses the norms with what comes before and after them.
    unpatch(model)
    report = isolated(_replace_all, model, parts, keep_logits)
    warn_of("kernelzoo.patch skipped", report.skipped)
    return report


def _replace_all(model: Module, wanted: dict[str, bool], keep_logits: bool) -> Patch:
    modules = dict(model.named_modules())
    stacked = {layer for m in modules.values() if isinstance(m, ModuleList) for layer in m}
    replaced, skipped, any_candidate = {}, {}, False
    known: dict[Hashable, Any] = {}
    held = compressed.set_aside(model, fp8_linears.recognise) if wanted["fp8"] else {}
    for name, module in reversed(modules.items()):  # A parent's probe asks about its children.
        if type(module).__module__.startswith((_OUR_PACKAGE, "torch.jit.")):
            continue
        part = next((part for part, kind in PARTS.items() if kind.is_candidate(module)), None)
        any_candidate |= part is not None or hasattr(module, "config")
        if part is None or not wanted[part] or (part == "layer" and module not in stacked):
            continue
        if reason := held.get(module) or _foreign_forward(module, part):
            skipped[name] = reason
            continue
        # Experts that are modules of their own are many, and alike.
        key = likeness(module) if part in ("norm", "mlp") else name
        try:
            if key not in known:
                known[key] = attempt(PARTS[part].recognise, module)
            attempt(replace, module, part, keep_logits, known[key])
            replaced[name] = part
        except Mismatch as mismatch:
            skipped[name] = str(mismatch)
    if not any_candidate:
        raise ValueError(
            f"model is a {type(model).__name__} with no norm, MLP, attention or head; expected a "
            "transformer. kernelzoo.nn has modules to put into other models"
        )
    return Patch(model, dict(reversed(replaced.items())), dict(reversed(skipped.items())))


def _foreign_forward(module: Module, part: str) -> str | None:
    if not has_foreign_forward(module):
        return None
    if part == "fp8" and compressed.is_fp8(module):
        return "compressed-tensors has decompressed it; patch before the model's first call"
    return "another library has replaced its forward; patch before that one does"


def _new(stock: type, part: str, offset: float, keep_logits: bool) -> object:
    """Pickles name this function. The offset in them is found again by the probe."""
    return object.__new__(patched_class(stock, part, keep_logits))
