"""What counts as a regression: the "check" settings of asv.conf.json."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, Self

from ..schema.metrics import COMPILED_CODE, METRICS
from ..schema.stored_names import from_stored

THRESHOLDS = {metric.name: metric.threshold for metric in METRICS if metric.threshold}
_ACCEPTABLE = (*THRESHOLDS, COMPILED_CODE.name)


@dataclass(frozen=True)
class Acceptance:
    """A deliberate regression."""

    cases: str
    """A regular expression, as for `-b`."""
    metric: str
    reason: str
    up_to: float = math.inf

    def covers(self, case: str, metric: str, ratio: float | None) -> bool:
        within = ratio is None or ratio - 1 <= self.up_to
        return metric == self.metric and within and bool(re.search(self.cases, case))


@dataclass(frozen=True)
class Policy:
    thresholds: Mapping[str, float] = field(default_factory=lambda: THRESHOLDS)
    """For each metric, the smallest change that is reported, as a fraction."""
    false_alarm_rate: float = 0.01
    """The most that noise may risk failing a whole check, however many cases it has."""
    accept: tuple[Acceptance, ...] = ()

    @classmethod
    def from_settings(cls, settings: object) -> Self:
        """Raises `ValueError`, with the setting's path."""
        given = _object("check", settings, ("thresholds", "false_alarm_rate", "accept"))
        thresholds = _object("check.thresholds", given.get("thresholds", {}), THRESHOLDS)
        entries = given.get("accept", [])
        if not isinstance(entries, list):
            raise _wrong("check.accept", entries, "a list")
        rate = given.get("false_alarm_rate", cls.false_alarm_rate)
        return cls(
            THRESHOLDS | {k: _fraction(f"check.thresholds.{k}", v) for k, v in thresholds.items()},
            _fraction("check.false_alarm_rate", rate, below=0.5),
            tuple(_acceptance(f"check.accept[{n}]", entry) for n, entry in enumerate(entries)),
        )


def _acceptance(path: str, entry: object) -> Acceptance:
    given = _object(path, entry, ("cases", "figure", "reason", "up_to"))
    for key in ("cases", "figure", "reason"):
        if key not in given:
            raise ValueError(f'"{path}" has no "{key}"; it needs "cases", "figure" and "reason"')
        if not (isinstance(given[key], str) and given[key].strip()):
            raise _wrong(f"{path}.{key}", given[key], "some text")
    if given["figure"] not in _ACCEPTABLE:
        raise _wrong(f"{path}.figure", given["figure"], f"one of {', '.join(_ACCEPTABLE)}")
    try:
        re.compile(given["cases"])
    except re.error as error:
        raise _wrong(f"{path}.cases", given["cases"], f"a regular expression ({error})") from None
    if "up_to" in given:
        given = given | {"up_to": _fraction(f"{path}.up_to", given["up_to"])}
    return Acceptance(**from_stored(given))


def _object(path: str, value: object, keys: Iterable[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _wrong(path, value, "an object")
    for key in value.keys() - keys:
        meant = get_close_matches(key.lower(), keys, 1)
        hint = f'did you mean "{meant[0]}"?' if meant else f"expected {', '.join(keys)}"
        raise ValueError(f'"{path}" has the unknown key "{key}"; {hint}')
    return value


def _fraction(path: str, value: object, below: float = math.inf) -> float:
    """A bare 5 could mean 5% or 500%, so from 1 up only the percentage will do."""
    number = math.nan
    if isinstance(value, str) and (percent := re.fullmatch(r"\s*(\d*\.?\d+)\s*%\s*", value)):
        number = float(percent[1]) / 100
    elif isinstance(value, int | float) and value < 1:
        number = value
    if not 0 < number < below:
        limit = "" if below == math.inf else f" and below {below:.0%}"
        raise _wrong(path, value, f'a percentage above 0{limit}, as "5%" or as 0.05')
    return number


def _wrong(path: str, value: object, expected: str) -> ValueError:
    return ValueError(f'"{path}" is {json.dumps(value, ensure_ascii=False)}; expected {expected}')
