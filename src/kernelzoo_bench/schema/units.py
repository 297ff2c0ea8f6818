"""Quantities as short text."""

import math


def significant(value: float) -> str:
    """Show at least three digits, and never an exponent."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}" if value > 0 else "0"


def percent(ratio: float) -> str:
    change = ratio - 1
    if math.isinf(change):
        return "from 0"
    return f"{change:+.{1 if abs(change) < 0.0995 else 0}%}"


def seconds(value: float) -> str:
    scale, unit = (1e6, "µs") if value < 1e-2 else (1e3, "ms") if value < 10 else (1, "s")
    return f"{significant(value * scale)} {unit}"


def size(count: float) -> str:
    power = min(3, int(math.log2(max(count, 1)) // 10))
    return f"{significant(count / 1024**power)} {'KMG'[power - 1]}iB" if power else f"{count:.0f} B"


def quantity(value: float, unit: str) -> str:
    """Show a value in any of asv's units."""
    if value >= 0 and unit in ("seconds", "bytes"):
        return seconds(value) if unit == "seconds" else size(value)
    suffix = {"x": "×", "%": "%", "unit": "", "relative": "", "": ""}.get(unit, f" {unit}")
    return f"{value:.4g}{suffix}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "s")
