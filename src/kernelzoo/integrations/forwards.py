"""What a patched model's norms, MLPs and attention layers run."""

import inspect
from types import CellType, FunctionType
from typing import Any

from torch import Tensor

from ..nn.mlp import run_mlp
from ..norm.ops import rms_norm
from ..rotary.ops import rope
from .conventions import activation_of, eps_of

_ROTATE = "apply_rotary_pos_emb"


def norm(self: Any, hidden_states: Tensor) -> Tensor:
    return rms_norm(hidden_states, self.weight, eps_of(self), weight_offset=self.weight_offset)


def mlp(self: Any, x: Tensor) -> Tensor:
    return run_mlp(self, x, activation_of(self))


def mlp_skip_reason(module: Any) -> str | None:
    try:
        activation_of(module)
    except ValueError as error:
        return str(error)
    return None


def attention(stock: Any) -> FunctionType:
    """Return transformers' own `forward`, but with our rotary embedding.

    Its arguments and its use of the cache change between releases, so it is not written again
    here. It is the same code over other globals, which leaves other models alone.
    """
    return _with_global(stock.forward, _ROTATE, rope)


def rope_skip_reason(stock: Any) -> str | None:
    if _ROTATE in inspect.unwrap(stock.forward).__code__.co_names:
        return None
    return f"in this release of transformers {stock.__name__} does not call {_ROTATE}"


def _with_global(function: Any, name: str, value: object) -> FunctionType:
    """Copy a function, and the decorators round it, so that it sees another value for a global."""
    scope, closure, attributes = function.__globals__, function.__closure__, dict(vars(function))
    if inner := attributes.get("__wrapped__"):
        copied = attributes["__wrapped__"] = _with_global(inner, name, value)
        closure = tuple(CellType(copied) if c.cell_contents is inner else c for c in closure or ())
    else:
        # torch.compile would look a global up in the module that `__name__` names.
        scope = {key: item for key, item in scope.items() if key != "__name__"} | {name: value}
    copy = FunctionType(
        function.__code__.replace(), scope, function.__name__, function.__defaults__, closure
    )
    copy.__kwdefaults__, copy.__annotations__ = function.__kwdefaults__, function.__annotations__
    vars(copy).update(attributes)
    return copy
