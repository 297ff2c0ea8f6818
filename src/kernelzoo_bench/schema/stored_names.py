"""Fields that go by another name in stored files and JSON reports, whose keys never change."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

_STORED = {"metric": "figure", "metrics": "figures", "results": "rulings"}


def stored_name(field: str) -> str:
    return _STORED.get(field, field)


def to_stored(record: Any) -> dict[str, Any]:
    """Like `dataclasses.asdict`, but with the stored names."""
    return asdict(record, dict_factory=lambda fields: {stored_name(k): v for k, v in fields})


def from_stored(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Give one object's keys the names of their fields."""
    fields = {name: field for field, name in _STORED.items()}
    return {fields.get(key, key): value for key, value in stored.items()}
