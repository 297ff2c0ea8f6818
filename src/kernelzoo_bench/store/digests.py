"""Stable names for things whose own names cannot be file names."""

import hashlib


def digest(*parts: str) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
