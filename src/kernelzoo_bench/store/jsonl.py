"""Files of JSON Lines that only grow, so that a kill can cost no more than the line it cuts."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..schema.errors import UserError

FORMAT = 1


class JournalError(UserError):
    pass


def append(path: Path, entry: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    line = json.dumps({"format": FORMAT, **entry}, separators=(",", ":")).encode() + b"\n"
    with path.open("ab+") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # A killed run's torn line must not swallow this one.
                line = b"\n" + line
        file.write(line)


def replay(path: Path, apply: Callable[[dict[str, Any]], None]) -> list[int]:
    """Hand each entry to `apply`, and return the numbers of the lines that made no sense."""
    unreadable = []
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
        try:
            entry = json.loads(line)
            if entry["format"] > FORMAT:
                raise JournalError(
                    f"{path} is in format {entry['format']}, and this kernelzoo reads up to "
                    f"{FORMAT}; upgrade kernelzoo"
                )
            apply(entry)
        except (ValueError, KeyError, TypeError, AttributeError, ArithmeticError, RecursionError):
            unreadable.append(number)
    return unreadable
