"""Find model code that reads a layer's weight itself. That would miss a quantised one's scale."""

import dis
import inspect
import re
from functools import cache
from typing import Any

_HARMLESS = ("shape", "size", "device")


def reader_of(model: Any, name: str) -> str | None:
    """Name a class above the module whose code uses its weight other than by calling it."""
    *above, own = name.split(".")
    for depth in range(len(above) + 1):
        kind: Any = type(model.get_submodule(".".join(above[:depth])))
        if own in _weights_read_by(kind):
            return str(kind.__name__)
    return None


@cache
def _weights_read_by(kind: type) -> set[str]:
    """Return each `child` of which a method has `child.weight`, but for its shape or its device."""
    found = set()
    for base in kind.__mro__:
        for name, member in vars(base).items():
            code = getattr(inspect.unwrap(member), "__code__", None) if callable(member) else None
            if code is None or "weight" not in code.co_names or re.search("init|reset", name):
                continue
            steps = [step.argval for step in dis.get_instructions(code)]
            for child, attribute, after in zip(steps, steps[1:], steps[2:], strict=False):
                if attribute == "weight" and isinstance(child, str) and after not in _HARMLESS:
                    found.add(child)
    return found
