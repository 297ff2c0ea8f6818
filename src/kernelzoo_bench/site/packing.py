"""Data files repeat their keys and texts thousands of times, so each stands once, in a table."""

from typing import Any


def packed(data: object) -> list[Any]:
    """Return the texts, the lists of keys, and `data` with numbers in their place.

    A text becomes its number, as a text. An object becomes `{number of its keys: its values}`.
    `unpacked` in common.js undoes it.
    """
    texts: dict[str, int] = {}
    keys: dict[tuple[str, ...], int] = {}

    def pack(value: object) -> object:
        if isinstance(value, str):
            return str(texts.setdefault(value, len(texts)))
        if isinstance(value, list | tuple):
            return [*map(pack, value)]
        if isinstance(value, dict):
            return {keys.setdefault(tuple(value), len(keys)): [*map(pack, value.values())]}
        return value

    body = pack(data)
    return [[*texts], [*keys], body]
