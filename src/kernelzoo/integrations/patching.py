"""`patch` and `unpatch`: one transformers model instance on our kernels, and off them again.

A patched module keeps its parameters, children and hooks. Only its class changes, to a subclass of
the same name with another `forward`. So copies and replicas are patched too, and other instances
are not.
"""

import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from types import MethodType
from typing import Any

from torch.nn import Module

from ..runtime import checks
from . import causal_lm, decoder_layer, experts, forwards

_COMMON = {"norm": "RMSNorm", "layer": "DecoderLayer", "rope": "Attention"}
_DENSE = _COMMON | {"mlp": "MLP", "loss": "ForCausalLM"}
_SPARSE = _COMMON | {"experts": "Experts"}
# By `config.model_type`: how its classes' names start, what its norms add to their weights, and
# how the name of each part's class ends.
_FAMILIES = {
    "llama": ("Llama", 0.0, _DENSE),
    "mistral": ("Mistral", 0.0, _DENSE),
    "qwen2": ("Qwen2", 0.0, _DENSE),
    "qwen3": ("Qwen3", 0.0, _DENSE),
    "gemma": ("Gemma", 1.0, _DENSE),
    "gemma2": ("Gemma2", 1.0, _DENSE),
    "mixtral": ("Mixtral", 0.0, _SPARSE),
    "qwen3_moe": ("Qwen3Moe", 0.0, _SPARSE | {"mlp": "MLP"}),
}
_STOCK = "_kernelzoo_stock"


@dataclass(frozen=True)
class Patch:
    """What `patch` did. Modules go by their names in `named_modules`; the root's is empty."""

    model: Module = field(repr=False)
    replaced: dict[str, str]
    """The part of each patched module: "norm", "layer", "mlp", "experts", "rope" or "loss"."""
    skipped: dict[str, str]
    """For each module that was asked for and left as it was: why."""

    def undo(self) -> None:
        unpatch(self.model)

    def __str__(self) -> str:
        counts = ", ".join(f"{n} {part}" for part, n in Counter(self.replaced.values()).items())
        lines = [f"{type(self.model).__name__}: replaced {counts or 'nothing'}"]
        return "\n".join(
            lines + [f"skipped {n or 'the root'}: {w}" for n, w in self.skipped.items()]
        )


def patch(
    model: Module,
    *,
    norm: bool = True,
    mlp: bool = True,
    rope: bool = True,
    loss: bool = True,
    experts: bool = True,
    keep_logits: bool = False,
) -> Patch:
    """Switch a Llama, Mistral, Qwen2, Qwen3, Gemma or Gemma 2 model to our kernels, in place.

    `model` may be wrapped, as by PEFT. A second call replaces the first one's choices. With `loss`,
    a training step that is given labels returns no logits, unless `keep_logits` asks for them.

    It also takes Mixtral and Qwen3-MoE. Their `experts` are then for inference only.
    """
    parts = {"norm": norm, "mlp": mlp, "rope": rope, "loss": loss, "experts": experts}
    for name, value in (parts | {"keep_logits": keep_logits}).items():
        checks.flag(name, value)
    parts["layer"] = norm  # It fuses the norms with what comes before and after them.
    kinds = _stock_classes(model)
    changes, replaced, skipped = [], {}, {}
    for name, module in model.named_modules():
        own = vars(type(module)).get(_STOCK, type(module))
        stock = next((base for base in own.__mro__ if base in kinds), None)
        if stock is None or not parts[kinds[stock][0]]:
            continue
        part, offset = kinds[stock]
        if skip_reason := _skip_reason(module, own, stock, part):
            skipped[name] = skip_reason
        else:
            changes.append(
                (module, _patched_class(own, part, offset, keep_logits and part == "loss"))
            )
            replaced[name] = part
    unpatch(model)
    for module, patched in changes:
        _become(module, patched)
    if skipped:
        (name, reason), *others = skipped.items()
        more = f" and {len(others)} more" if others else ""
        warnings.warn(f"kernelzoo.patch skipped {name or 'the root'}{more}: {reason}", stacklevel=2)
    return Patch(model, replaced, skipped)


def unpatch(model: Module) -> None:
    """Put transformers' own code back. A model that is not patched stays as it is."""
    _check_module(model)
    for name, module in model.named_modules():
        if hasattr(type(module), _STOCK) and _STOCK not in vars(type(module)):
            raise ValueError(
                f"{name or 'the root'} has become a {type(module).__name__} since it was patched; "
                "expected to patch and unpatch before a library such as FSDP changes its class"
            )
    for module in model.modules():
        if stock := vars(type(module)).get(_STOCK):
            _become(module, stock)


def _check_module(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a transformers model")


def _stock_classes(model: Module) -> dict[type, tuple[str, float]]:
    """Return the part and norm offset of each class that the model's architectures define."""
    _check_module(model)
    kinds = {
        getattr(modeling, prefix + suffix): (part, offset)
        for modeling, prefix, offset, classes in _loaded_families()
        if any(
            isinstance(module, getattr(modeling, f"{prefix}Model")) for module in model.modules()
        )
        for part, suffix in classes.items()
    }
    if not kinds:
        model_type = getattr(getattr(model, "config", None), "model_type", None)
        raise ValueError(
            f"model is a {type(model).__name__}{f' of type {model_type!r}' if model_type else ''}; "
            f"expected one built on transformers' own classes for {', '.join(_FAMILIES)}. "
            "kernelzoo.nn has modules to put into other models"
        )
    return kinds


def _loaded_families() -> Iterator[tuple[Any, str, float, dict[str, str]]]:
    """A model's own module has been imported, so transformers need not be imported here."""
    for name, family in _FAMILIES.items():
        if modeling := sys.modules.get(f"transformers.models.{name}.modeling_{name}"):
            yield modeling, *family


def _skip_reason(module: Module, own: Any, stock: Any, part: str) -> str | None:
    if own.forward is not stock.forward:
        return f"its class {own.__name__} has a forward of its own"
    if "forward" in vars(module) and not _bound_forwards(module):
        return "another library has replaced its forward; patch the model before that one does"
    if part == "mlp":
        return forwards.mlp_skip_reason(module)
    if part == "experts":
        return experts.skip_reason(module)
    if part == "layer":
        return decoder_layer.skip_reason(stock)
    return forwards.rope_skip_reason(stock) if part == "rope" else None


def _bound_forwards(module: Module) -> list[str]:
    """Name the attributes that hold the class's `forward`, as accelerate's device hooks do."""
    return [
        name
        for name in ("forward", "_old_forward")
        if getattr(vars(module).get(name), "__func__", None) is type(module).forward
    ]


def _become(module: Module, kind: Any) -> None:
    bound = _bound_forwards(module)
    module.__class__ = kind
    for name in bound:
        vars(module)[name] = MethodType(kind.forward, module)


@cache
def _patched_class(stock: Any, part: str, offset: float, keep_logits: bool) -> type:
    def reduce(self: Module, protocol: int) -> tuple[Any, ...]:
        return _new, (stock, part, offset, keep_logits), self.__getstate__()

    members: dict[str, Callable[[], dict[str, Any]]] = {
        "norm": lambda: {"forward": forwards.norm, "weight_offset": offset},
        "layer": lambda: {"forward": decoder_layer.forward_for(stock)},
        "mlp": lambda: {"forward": forwards.mlp},
        "experts": lambda: {"forward": experts.forward},
        "rope": lambda: {"forward": forwards.attention(stock)},
        "loss": lambda: causal_lm.members(stock, keep_logits),
    }
    # transformers finds classes by name, and reads the source of the module that they name.
    same = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(
        stock.__name__,
        (stock,),
        {**same, **members[part](), _STOCK: stock, "__reduce_ex__": reduce},
    )


def _new(*recipe: Any) -> object:
    """Pickles name this function."""
    return object.__new__(_patched_class(*recipe))
