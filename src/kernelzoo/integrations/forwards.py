"""Ways to reuse a module's own `forward`, whose arguments and steps change between releases."""

import inspect
from collections.abc import Callable
from functools import wraps
from types import CellType, FunctionType
from typing import Any

from ..runtime.closures import cells_of, closure_of

Function = Callable[..., Any]

STOCK = "_kernelzoo_stock"
"""The attribute in which a patched class keeps the class that it replaces."""
RECIPE = "_kernelzoo_recipe"
"""The attribute in which a module keeps what its probe found."""


def stock_class(module: Any) -> Any:
    return getattr(type(module), STOCK, type(module))


def innermost(stock: Any) -> Any:
    """Return a class's `forward` without its decorators."""
    return inspect.unwrap(stock.forward)


def positional(stock: Any, run: Function) -> Function:
    """Return a `forward` that takes the stock one's arguments, and calls `run` with the recipe."""
    names = list(inspect.signature(stock.forward).parameters)[1:]

    @wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            args = (*args, *[kwargs.pop(name) for name in names[len(args) :] if name in kwargs])
        return run(self, self._kernelzoo_recipe, *args, **kwargs)

    return forward


def redecorated(function: Any, body: Function) -> Any:
    """Return a copy of a decorated function that has `body` inside the same decorators."""
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        return body
    copied, held = redecorated(inner, body), closure_of(function)
    if not any(value is inner for value in held.values()):
        raise TypeError("a decorator round its forward cannot be copied")
    cells = [CellType(copied) if held.get(n) is inner else c for n, c in cells_of(function).items()]
    copy = _copy(function, function.__globals__, tuple(cells))
    copy.__wrapped__ = copied
    return copy


def with_globals(function: Any, values: dict[str, object]) -> Any:
    """Return a copy of a function that sees other values for some globals."""
    # torch.compile would look a global up in the module that `__name__` names.
    scope = {name: value for name, value in function.__globals__.items() if name != "__name__"}
    return _copy(function, scope | values, function.__closure__)


def _copy(function: Any, scope: dict[str, Any], closure: Any) -> Any:
    copy = FunctionType(
        function.__code__.replace(), scope, function.__name__, function.__defaults__, closure
    )
    copy.__kwdefaults__, copy.__annotations__ = function.__kwdefaults__, function.__annotations__
    copy.__doc__, copy.__qualname__ = function.__doc__, function.__qualname__
    vars(copy).update(vars(function))
    return copy


class View:
    """A module as its own `forward` is to see it, with stand-ins for some members."""

    _module: Any

    def __init__(self, module: Any, stand_ins: dict[str, Any]) -> None:
        object.__setattr__(self, "_module", module)
        for name, stand_in in stand_ins.items():
            object.__setattr__(self, name, stand_in)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._module, name, value)


class StandIn:
    """A child module with the same attributes, whose call goes to `function(child, ...)`."""

    def __init__(self, child: Any, function: Function) -> None:
        self._child, self._function = child, function

    def __getattr__(self, name: str) -> Any:
        return getattr(self._child, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._child, *args, **kwargs)


class Shadowed:
    """Give a module other members for a while. Unlike a `View`, its hooks see them too."""

    def __init__(self, module: Any, stand_ins: dict[str, Any]) -> None:
        self._members, self._stand_ins = vars(module), stand_ins

    def __enter__(self) -> None:
        members = self._members
        self._hidden = {name: members[name] for name in self._stand_ins if name in members}
        members.update(self._stand_ins)

    def __exit__(self, *error: object) -> None:
        for name in self._stand_ins:
            self._members.pop(name, None)
        self._members.update(self._hidden)
