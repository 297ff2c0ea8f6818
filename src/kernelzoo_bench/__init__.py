"""The tracker: it measures declared cases and follows them with asv. It knows no kernel."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .case import Case
    from .scripting.measuring import bench

__all__ = ["Case", "bench"]
_HOMES = {"Case": ".case", "bench": ".scripting.measuring"}


def __getattr__(name: str) -> Any:
    """Both need torch, which pytest and the commands that only read results should not load."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
