"""Read PEFT's LoRA layers, so that their adapters can run inside the base layers' GEMMs.

The modules stay as they are, and are read at each call: adapters come and go, and are switched on
and off. Each layer of a model asks at every step, so this avoids `Module`'s slow attribute lookup.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Dropout, Identity, Linear

from ..lora.ops import Normed, lora_block
from ..lora.records import Layer
from ..runtime import checks
from ..runtime.dispatch import PLAIN_TYPES, is_eager, is_unhooked, may_autocast
from ..runtime.recompute import remembered
from .wrappers import held_parameters, linear_obstacle

SOURCE = "_kernelzoo_source"
"""The attribute in which a norm's result keeps a `Normed`."""

_PEFT = "peft.tuners.lora"


def is_adapted(linear: Any) -> bool:
    return type(linear).__module__.startswith(_PEFT)


def _active(linear: Any) -> list[str]:
    if linear.disable_adapters or linear.merged:
        return []
    known = linear._modules["lora_A"]._modules
    return [name for name in linear.active_adapters if name in known]


def _plain_obstacle(linear: Any) -> str | None:
    if type(linear) is not Linear or type(held_parameters(linear)["weight"]) not in PLAIN_TYPES:
        return linear_obstacle(linear, bias=True) or "is sharded or parametrized"
    return None if is_unhooked(linear) else "has hooks"


def obstacle(linear: Any) -> str | None:
    """Say why a linear layer, with or without adapters, has to be called as a module."""
    if not is_adapted(linear):
        return _plain_obstacle(linear)
    children = linear._modules
    if found := _plain_obstacle(children["base_layer"]):
        return f"has a base layer that {found}"
    if type(linear).forward.__module__ != f"{_PEFT}.layer" or type(linear).__name__ != "Linear":
        return f"is a peft {type(linear).__name__} with a forward of its own"
    if not is_unhooked(linear):
        return "has hooks"
    if linear.merged and linear.disable_adapters:
        return "has adapters to unmerge"
    names = _active(linear)
    for name in names:
        if name in linear.lora_variant:
            variant = type(linear.lora_variant[name]).__name__.removesuffix("LinearVariant")
            return f"uses {'DoRA' if variant == 'Dora' else variant}"
        a, b = children["lora_A"]._modules[name], children["lora_B"]._modules[name]
        if found := _plain_obstacle(a) or _plain_obstacle(b):
            return f"has an adapter that {found}"
        if held_parameters(b)["bias"] is not None:
            return "has an adapter with a bias"
        dropout = children["lora_dropout"]._modules[name]
        if type(dropout) not in (Identity, Dropout) or not is_unhooked(dropout):
            return "has a dropout with hooks, or of another kind"
        if (rate := _rate(dropout)) == 1 or (rate and len(names) > 1):
            return "drops everything" if rate == 1 else "has several active adapters with dropout"
    return None


def _rate(dropout: Any) -> float:
    return dropout.p if type(dropout) is Dropout and dropout.training else 0.0


def _layer(linear: Any) -> Layer:
    adapted, children = is_adapted(linear), linear._modules
    base = held_parameters(children["base_layer"] if adapted else linear)
    if not (adapted and (names := _active(linear))):
        return Layer(base["weight"], base["bias"])
    a = [held_parameters(children["lora_A"]._modules[name])["weight"] for name in names]
    b = [held_parameters(children["lora_B"]._modules[name])["weight"] for name in names]
    if len(names) == 1:
        rate = _rate(children["lora_dropout"]._modules[names[0]])
        return Layer(base["weight"], base["bias"], a[0], b[0], linear.scaling[names[0]], rate)
    # Several adapters are one, whose rank is the sum of theirs.
    b = [matrix * linear.scaling[name] for matrix, name in zip(b, names, strict=True)]
    return Layer(base["weight"], base["bias"], torch.cat(a), torch.cat(b, 1))


def base_of(linear: Any) -> Any:
    return linear._modules["base_layer"] if is_adapted(linear) else linear


def can_fuse(linears: list[Any], x: Any) -> bool:
    """Whether `fused` may take the place of these layers' calls on an input like x."""
    if not (is_eager((x,)) or (is_compiling() and type(x) is Tensor)):
        return False
    if x.dtype not in checks.FLOATS or not x.numel() or any(map(obstacle, linears)):
        return False
    weights = [held_parameters(base_of(linear))["weight"] for linear in linears]
    dtypes = checks.FLOATS if _autocast_dtype(x) else (x.dtype,)
    return all(weight.dtype in dtypes and weight.device == x.device for weight in weights)


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    if not may_autocast() or x.is_meta or not torch.is_autocast_enabled(kind := x.device.type):
        return None
    return torch.get_autocast_dtype(kind)


def fused(linears: list[Any], x: Tensor, activation: str | None = None) -> tuple[Tensor, ...]:
    """Return the layers' outputs, or with an `activation` that of their gated MLP."""
    layers = [_layer(linear) for linear in linears]
    if dtype := _autocast_dtype(x):
        x = x if x.dtype == dtype else x.to(dtype)
        layers = [each if each.weight.dtype == dtype else _cast(each, dtype) for each in layers]
    source: Normed | None = None if is_compiling() else x.__dict__.get(SOURCE)
    return lora_block(
        x, layers, activation, source if source and not (x.is_inference() or x._version) else None
    )


def _cast(layer: Layer, dtype: torch.dtype) -> Layer:
    bias = None if layer.bias is None else layer.bias.to(dtype)
    return Layer(layer.weight.to(dtype), bias, *layer[2:])


def mark_source(normed: Tensor, x: Tensor, settings: tuple[Tensor, float, float]) -> None:
    """Note that `normed` is the norm of x, so that a fused layer need not keep it."""
    if not is_compiling() and torch.is_grad_enabled() and type(normed) is Tensor:
        normed.__dict__[SOURCE] = Normed(x, *settings)


def call(linear: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand in for a call of any linear layer."""
    if is_adapted(linear) and not (args or kwargs) and remembered(linear, can_fuse([linear], x)):
        return fused([linear], x)[0]
    return linear(x, *args, **kwargs)


def unfused(parent: Any, names: tuple[str, ...]) -> str | None:
    """Say why the adapter of one of these children is not fused."""
    for name in names:
        linear = parent._modules.get(name)
        if is_adapted(linear) and (found := obstacle(linear)):
            return f"{name} {found}"
    return None
