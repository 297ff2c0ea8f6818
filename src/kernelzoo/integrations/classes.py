"""A patched module keeps its parameters, children and hooks. Only its class changes.

That becomes a subclass of the same name with another `forward`. So copies and replicas are patched
too, and other instances are not.
"""

import warnings
from functools import cache
from types import MethodType
from typing import Any

from torch.nn import Module

from . import causal_lm, compressed, decoder_layer, experts, fp8_linears, mlps, norms, rotary
from .forwards import RECIPE, STOCK
from .probing import Mismatch, isolated
from .wrappers import bound_forward_cell

PARTS: dict[str, Any] = {
    "fp8": fp8_linears,
    "loss": causal_lm,
    "experts": experts,
    "norm": norms,
    "rope": rotary,
    "mlp": mlps,
    "layer": decoder_layer,
}
"""A module is the first of these whose `is_candidate` takes it. Each also has `recognise`, which
returns a recipe or raises `Mismatch`, the `members` of the patched class, and `limit`."""

_PART = "_kernelzoo_part"


def part_of(module: Module) -> str | None:
    return getattr(type(module), _PART, None)


def replace(module: Module, part: str, keep_logits: bool, recipe: object) -> None:
    _become(module, patched_class(type(module), part, keep_logits and part == "loss"))
    vars(module)[RECIPE] = recipe


def unpatch(model: Module) -> None:
    """Put transformers' own code back. A model that is not patched stays as it is."""
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a transformers model")
    for name, module in model.named_modules():
        if hasattr(type(module), STOCK) and STOCK not in vars(type(module)):
            raise ValueError(
                f"{name or 'the root'} has become a {type(module).__name__} since it was patched; "
                "expected to patch after a library such as FSDP changes its class, or only once"
            )
    for module in model.modules():
        if stock := vars(type(module)).get(STOCK):
            _become(module, stock)
            vars(module).pop(RECIPE, None)
    compressed.put_back(model)


def has_foreign_forward(module: Module) -> bool:
    """Whether the instance has a `forward` that would not reach a patched class's."""
    return "forward" in vars(module) and not (_bound_forwards(module) or bound_forward_cell(module))


def _bound_forwards(module: Module) -> list[str]:
    """Name the attributes that hold the class's `forward`, as accelerate's device hooks do."""
    return [
        name
        for name in ("forward", "_old_forward")
        if getattr(vars(module).get(name), "__func__", None) is type(module).forward
    ]


def _become(module: Module, kind: Any) -> None:
    names, cell = _bound_forwards(module), bound_forward_cell(module)
    module.__class__ = kind
    for name in names:
        vars(module)[name] = MethodType(kind.forward, module)
    if cell:
        cell.cell_contents = MethodType(kind.forward, module)


def patched_class(stock: Any, part: str, keep_logits: bool) -> type:
    code = stock.forward, *rotary.rotary_functions(stock).values()
    return _patched_class(stock, part, keep_logits, code)


@cache
def _patched_class(stock: Any, part: str, keep_logits: bool, code: object) -> type:
    """`code` is what the class is built from. Another library may replace that between calls."""

    def reduce(self: Module, protocol: int) -> tuple[Any, ...]:
        from .patching import _new

        state = {name: value for name, value in self.__getstate__().items() if name != RECIPE}
        return _new, (stock, part, 0.0, keep_logits), state

    def restore(self: Module, state: dict[str, Any]) -> None:
        """A pickle holds no recipe, since the code that it is loaded with may be different."""
        stock.__setstate__(self, state)
        try:
            vars(self)[RECIPE] = isolated(PARTS[part].recognise, self)
        except Mismatch as reason:
            _become(self, stock)
            warnings.warn(f"a copy of a {stock.__name__} is not patched: {reason}", stacklevel=2)

    own = isolated(PARTS[part].members, stock, *([keep_logits] if part == "loss" else []))
    own |= {STOCK: stock, _PART: part, "__reduce_ex__": reduce, "__setstate__": restore}
    # transformers finds classes by name, and reads the source of the module that they name.
    same = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(stock)(stock.__name__, (stock,), same | own)  # type: ignore[no-any-return]
