"""A tensor that is not computed yet, so that the steps which lead to it can be fused with the next.

A model's own `forward` passes it round. Any use that a subclass does not expect computes it.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

_NAMES = {torch.add: "add", torch.mul: "mul", torch.div: "truediv", torch.tanh: "tanh"}


class Lazy:
    def value(self) -> Tensor:
        raise NotImplementedError

    def record(self, name: str, *operands: Any) -> "Lazy | None":
        """Return the result of a torch function or an operator, if that can wait too."""
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.value(), name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function in _NAMES and not kwargs and isinstance(args[0], Lazy):
            later = args[0].record(_NAMES[function], *args[1:])
            if later is not None:
                return later
        return function(*tree_map(computed, args), **tree_map(computed, kwargs or {}))


def computed(value: Any) -> Any:
    return value.value() if isinstance(value, Lazy) else value


def _operator(name: str, function: Callable[..., Any], reflected: bool) -> Callable[..., Any]:
    def method(self: Lazy, *operands: Any) -> Any:
        later = self.record(name, *operands)
        if later is not None:
            return later
        values = [self.value(), *[computed(operand) for operand in operands]]
        return function(*(values[::-1] if reflected else values))

    return method


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
    setattr(Lazy, f"__{_name}__", _operator(_name, getattr(operator, _name), False))
    setattr(Lazy, f"__r{_name}__", _operator(f"r{_name}", getattr(operator, _name), True))
for _name in ("neg", "getitem", "setitem", "lt", "le", "gt", "ge"):
    setattr(Lazy, f"__{_name}__", _operator(_name, getattr(operator, _name), False))
