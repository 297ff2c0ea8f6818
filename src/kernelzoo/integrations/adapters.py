"""Read PEFT's LoRA layers, so that their adapters can run inside the base layers' GEMMs.

The modules stay as they are, and are read at each call: adapters come and go, and are switched on
and off. Each layer of a model asks at every step, so this avoids `Module`'s slow attribute lookup.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Dropout, Identity, Linear

from ..linear.ops import linear_block
from ..linear.records import Layer
from ..runtime import checks
from ..runtime.dispatch import OPTIONAL_TYPES, PLAIN_TYPES, is_eager, is_unhooked, may_autocast
from ..runtime.recompute import remembered_if_any
from ..runtime.sharding import is_dtensor
from .wrappers import held_parameters, linear_obstacle

_PEFT = "peft.tuners.lora"
_PEFT_LAYERS = f"{_PEFT}.layer"


def is_adapted(linear: Any) -> bool:
    return type(linear).__module__.startswith(_PEFT)


def _plain(linear: Any) -> dict[str, Any] | str:
    """Return the parameters of an ordinary linear layer, or say how this one differs."""
    if type(linear) is Linear:
        weight = (held := held_parameters(linear))["weight"]
        if type(weight) in PLAIN_TYPES or is_dtensor(weight):  # FSDP2 gathers it for each call.
            return held
    if not hasattr(linear, "weight"):
        return f"is a {type(linear).__name__}"
    return linear_obstacle(linear, bias=True) or "is parametrized"


def read(linear: Any) -> Layer | str:
    """Return what a linear layer computes, or say why it has to be called as a module."""
    kind = type(linear)
    if kind is Linear or not is_adapted(linear):
        if isinstance(base := _plain(linear), str):
            return base
        return Layer(base["weight"], base["bias"]) if is_unhooked(linear) else "has hooks"
    children = linear._modules
    if isinstance(base := _plain(children["base_layer"]), str):
        return f"has a base layer that {base}"
    if kind.__name__ != "Linear" or kind.forward.__module__ != _PEFT_LAYERS:
        return f"is a peft {kind.__name__} with a forward of its own"
    if not is_unhooked(linear, children["base_layer"]):
        return "has hooks"
    merged, disabled, found = linear.merged, linear.disable_adapters, []
    if merged and disabled:
        return "has adapters to unmerge"
    for name in () if merged or disabled else linear.active_adapters:
        if name in children["lora_A"]._modules:
            if isinstance(adapter := _adapter(linear, name), str):
                return adapter
            found.append(adapter)
    if len(found) > 1:
        return _joined(base, found)
    return Layer(base["weight"], base["bias"], *(found[0] if found else ()))


_Adapter = tuple[Tensor, Tensor, float, float]


def _adapter(linear: Any, name: str) -> _Adapter | str:
    if name in linear.lora_variant:
        variant = type(linear.lora_variant[name]).__name__.removesuffix("LinearVariant")
        return f"uses {'DoRA' if variant == 'Dora' else variant}"
    children = linear._modules
    first, second = children["lora_A"]._modules[name], children["lora_B"]._modules[name]
    a, b, dropout = _plain(first), _plain(second), children["lora_dropout"]._modules[name]
    if isinstance(a, str) or isinstance(b, str):
        return f"has an adapter that {a if isinstance(a, str) else b}"
    if not is_unhooked(first, second, dropout):
        return "has an adapter that has hooks"
    if b["bias"] is not None:
        return "has an adapter with a bias"
    rate = 0.0
    if type(dropout) is not Identity:
        if type(dropout) is not Dropout or dropout.p == 1:
            return f"has {dropout} as its dropout"
        rate = dropout.p if dropout.training else 0.0
    return a["weight"], b["weight"], linear.scaling[name], rate


def _joined(base: dict[str, Any], adapters: list[_Adapter]) -> Layer | str:
    """Several adapters are one, whose rank is the sum of theirs."""
    if any(rate for *_, rate in adapters):
        return "has several active adapters with dropout"
    if is_dtensor(adapters[0][0]):  # Only a report asks now, and it must start no collective.
        return Layer(base["weight"], base["bias"], *adapters[0])
    a = torch.cat([a for a, *_ in adapters])
    b = torch.cat([b * scale for _, b, scale, _ in adapters], 1)
    return Layer(base["weight"], base["bias"], a, b)


def fusable(owner: object, linears: list[Any], x: Any) -> list[Layer] | None:
    """Return the layers, if `fused` may take the place of their calls on x.

    A recomputation gets the answer that `owner` got at first.
    """
    return remembered_if_any(owner, layers_for(linears, x))


def layers_for(linears: list[Any], x: Any) -> list[Any] | None:
    if not (is_eager((x,)) or (is_compiling() and type(x) is Tensor)):
        return None
    if x.dtype not in checks.FLOATS or not x.numel():
        return None
    layers, dtype, device = [read(linear) for linear in linears], x.dtype, x.device
    for layer in layers:
        if isinstance(layer, str) or layer.weight.device != device:
            return None
        if type(layer.weight) not in PLAIN_TYPES or type(layer.a) not in OPTIONAL_TYPES:
            return None
        own = layer.weight.dtype
        if own != dtype and not (own in checks.FLOATS and _autocast_dtype(x)):
            return None
    return layers


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    if not may_autocast() or x.is_meta:
        return None
    kind = "cuda" if x.is_cuda else x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def fused(layers: list[Layer], x: Tensor, activation: str | None = None) -> tuple[Tensor, ...]:
    """Return the layers' outputs, or with an `activation` that of their gated MLP."""
    if dtype := _autocast_dtype(x):
        x = x if x.dtype == dtype else x.to(dtype)
        layers = [each if each.weight.dtype == dtype else _cast(each, dtype) for each in layers]
    return linear_block(x, layers, activation)


def needs_no_cast(layers: list[Layer], x: Tensor) -> bool:
    dtype = x.dtype
    if _autocast_dtype(x) not in (None, dtype):
        return False
    return all([layer.weight.dtype == dtype for layer in layers])  # noqa: C419 (it is quicker)


def _cast(layer: Layer, dtype: torch.dtype) -> Layer:
    bias = None if layer.bias is None else layer.bias.to(dtype)
    return Layer(layer.weight.to(dtype), bias, *layer[2:])


def call(linear: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand in for a call of a linear layer."""
    if not (args or kwargs) and (layers := fusable(linear, [linear], x)):
        return fused(layers, x)[0]
    return linear(x, *args, **kwargs)


def call_adapted(linear: Any, x: Any) -> Any:
    return call(linear, x) if is_adapted(linear) else linear(x)


def unfused(parent: Any, names: tuple[str, ...]) -> str | None:
    """Say why the adapter of one of these children is not fused."""
    for name in names:
        linear = parent._modules.get(name)
        if is_adapted(linear) and isinstance(found := read(linear), str):
            return f"{name} {found}"
    return None
