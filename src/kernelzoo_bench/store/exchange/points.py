"""One value of one benchmark at one commit, whichever format it came in."""

import ast
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ...schema.errors import UserError

MOST_ROWS = 1_000_000
MOST_FILE_BYTES = 512 << 20


class BadInput(UserError):
    """The message starts with the file and the place in it."""


@dataclass(frozen=True, slots=True)
class Point:
    where: str
    """The file, and the line or entry."""
    name: str
    params: dict[str, str]
    """The values as asv labels them."""
    value: float | None
    """None for a failure, and NaN for a skip."""
    unit: str = ""
    higher_is_better: bool | None = None
    commit: str = ""
    date_ms: float | None = None
    machine: str = ""
    environment: str = ""
    version: str = ""
    quartiles: tuple[float, float] | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    """What an export carries beyond the value, so that the verdicts survive it."""


def label(value: object) -> str:
    """asv labels a parameter with its repr. A spreadsheet may have made 1024.0 of 1024."""
    if isinstance(value, str):
        with suppress(ValueError):
            if math.isfinite(number := float(value)) and "_" not in value:
                value = int(value) if value.strip().lstrip("+-").isdecimal() else number
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    return repr(value)


def unlabelled(text: str) -> object:
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if isinstance(value := ast.literal_eval(text), str | int | float):
            return value if not isinstance(value, float) or math.isfinite(value) else text
    return text
