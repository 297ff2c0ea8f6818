"""What a nested function takes from round it. Other libraries keep their settings there."""

from typing import Any


def closure_of(function: Any) -> dict[str, Any]:
    """Return the variables that a nested function takes from round it."""
    found = {}
    for name, cell in cells_of(function).items():
        try:
            found[name] = cell.cell_contents
        except ValueError:  # It has not been assigned yet.
            continue
    return found


def cells_of(function: Any) -> dict[str, Any]:
    cells = getattr(function, "__closure__", None)
    return dict(zip(function.__code__.co_freevars, cells, strict=True)) if cells else {}
