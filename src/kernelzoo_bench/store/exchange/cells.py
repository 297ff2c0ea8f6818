"""Numbers, dates, units and directions, as people and spreadsheets write them.

Each function raises `ValueError`, with what was expected.
"""

import math
import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime

from dateutil import parser

_SECONDS = {
    name: scale
    for scale, names in {
        60.0: ("min",),
        1.0: ("s", "sec", "second", "seconds"),
        1e-3: ("ms", "milliseconds"),
        1e-6: ("us", "µs", "μs", "microseconds"),
        1e-9: ("ns", "nanoseconds"),
    }.items()
    for name in names
}
_BYTES = {"b": 1.0, "byte": 1.0, "bytes": 1.0}
_BYTES |= {f"{p}b": 1000.0**n for n, p in enumerate("kmgt", 1)}
_BYTES |= {f"{p}ib": 1024.0**n for n, p in enumerate("kmgt", 1)}
_RATE = re.compile(r"(?i).*(/ ?s(ec)?|per second|flops|bps)|ops|hz|x")
_HIGHER = ("higher", "high", "up", "max", "more", "larger", "bigger")
_LOWER = ("lower", "low", "down", "min", "less", "smaller")
_GROUPING = re.compile(r"(?<=\d)[ '’_\u00a0\u202f](?=\d{3})")
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_DAY_AND_MONTH = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2\d{2,4}\b")


def number_reader(
    texts: Iterable[str], usual: str | None, given: str | None
) -> Callable[[str], float]:
    """The column's own values show its decimal mark. `usual` is the one that its file suggests."""
    marks = {mark for text in texts if (mark := _decimal_mark(_GROUPING.sub("", text)))}
    decimal = given or (marks.pop() if len(marks) == 1 else None)

    def read(text: str) -> float:
        plain = _GROUPING.sub("", text).replace("−", "-")
        mark = decimal or _decimal_mark(plain)
        if not mark and _EITHER_WAY.fullmatch(plain) and not (usual and usual in plain):
            raise ValueError("it could be a fraction or thousands; choose with --decimal")
        mark = mark or "."
        thousands = "," if mark == "." else "."
        grouped = rf"[-+]?[1-9]\d{{0,2}}([{thousands}]\d{{3}})+([{mark}]\d*)?"
        if thousands in plain and not re.fullmatch(grouped, plain):
            raise ValueError(f"expected a number with the decimal mark {mark!r}")
        plain = plain.replace(thousands, "").replace(mark, ".")
        if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", plain) or math.isinf(
            float(plain)
        ):
            raise ValueError("expected a number")
        return float(plain)

    return read


def _decimal_mark(text: str) -> str | None:
    marks = re.findall("[.,]", text)
    if not marks or _EITHER_WAY.fullmatch(text):
        return None
    if marks.count(marks[-1]) > 1:  # It groups thousands.
        return "," if marks[-1] == "." else "."
    return str(marks[-1])


def date_reader(texts: Iterable[str]) -> Callable[[str], float]:
    """Return milliseconds since 1970. The column's own values show whether its days come first."""
    found = [match for text in texts if (match := _DAY_AND_MONTH.match(text))]
    day_first = any(int(match[1]) > 12 or match[2] == "." for match in found)
    month_first = any(int(match[3]) > 12 for match in found)

    def read(text: str) -> float:
        match = _DAY_AND_MONTH.match(text)
        if match and day_first == month_first and int(match[1]) != int(match[3]):
            raise ValueError("its day and month could be either way round; write it as 2026-01-31")
        if re.fullmatch(r"\d{9,10}", text):
            return 1000.0 * int(text)
        try:
            # What a date leaves out would come from the default, so two defaults show that.
            first, second = (
                parser.parse(
                    text, default=datetime(2000 + n, n, n), dayfirst=bool(match and day_first)
                )
                for n in (1, 2)
            )
            moment = first.replace(tzinfo=first.tzinfo or UTC).timestamp()
            if first != second or not 0 <= moment < 32e9:
                raise ValueError
        except (ValueError, OverflowError):
            raise ValueError("expected a date, as 2026-01-31 or 2026-01-31T12:00:00Z") from None
        return round(1000 * moment)

    return read


def base_unit(unit: str) -> tuple[str, float]:
    """Return asv's unit, and how many of those one of `unit` is."""
    for name, known in (("seconds", _SECONDS), ("bytes", _BYTES)):
        if scale := known.get(unit.lower()):
            return name, scale
    return unit, 1.0


def is_higher_better(direction: str) -> bool:
    word = re.split(r"[\s_-]", direction.lower())[0]
    if word not in (*_HIGHER, *_LOWER):
        raise ValueError('expected "lower" or "higher", whichever is better')
    return word in _HIGHER


def direction_of(unit: str) -> bool | None:
    """Whether higher is better, as far as a unit tells."""
    return False if unit in ("seconds", "bytes") else True if _RATE.fullmatch(unit) else None


def as_text(text: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{text}" if re.match(r"'*[-=+@\t\r]", text) else text


def from_text(text: str) -> str:
    return text[1:] if re.match(r"'+[-=+@\t\r]", text) else text
