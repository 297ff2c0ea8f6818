"""The rule of `asv compare`: whether each benchmark got better or worse between two commits."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Any, Self

from ...schema import derive
from ...schema.metrics import CONTROL_TRAIT, tracked_by
from ...store.journal import Contents
from ..controls import control_moved

# Samples of one process agree far better than two processes do. On the host's clock the same
# code moves by tens of percent between processes, so smaller changes say nothing.
_HOST_CLOCK_FACTOR = 1.5

Journals = dict[str, tuple[Contents, Contents]]
"""For each environment, the base's and the head's."""
_LEAST_MOVE = 1.1

MEANINGS = {
    "-": "better",
    "*": "fixed",
    "": "unchanged",
    "~": "moved with its baseline",
    "+": "worse",
    "!": "newly failing",
    "x": "not comparable",
}


@dataclass(frozen=True)
class Rule:
    """How a change in one benchmark is read."""

    higher_is_better: bool
    least_factor: float
    """No smaller change counts, whatever the user asks for."""
    control: str | None
    """The benchmark that gives this metric without the host's speed, the measured ceiling or a
    peer. If that held still, it was not the package that changed."""

    @classmethod
    def of(cls, name: str, benchmarks: Mapping[str, dict[str, Any]], *, on_cpu: bool) -> Self:
        traits, suite = benchmarks.get(name, {}), name[: name.rfind(".") + 1]
        if on_cpu and traits.get("kernel_case") and traits["unit"] in ("seconds", "x"):
            traits = traits | {"host_clock": True}
            if traits["unit"] == "seconds":
                traits[CONTROL_TRAIT] = "track_speedup"
        elif (
            traits.get("kernel_case")
            and tracked_by(name).kind == "speedup"
            and CONTROL_TRAIT not in benchmarks.get(suite + "track_latency", {})
        ):
            # Device time needs no baseline, and one that waits for the host moves with it.
            traits = traits | {CONTROL_TRAIT: "track_latency"}
        return cls(
            higher_is_better=bool(traits.get("higher_is_better")),
            least_factor=_HOST_CLOCK_FACTOR if traits.get("host_clock") else 1,
            control=suite + traits[CONTROL_TRAIT] if CONTROL_TRAIT in traits else None,
        )


@dataclass(frozen=True)
class StoredValue:
    value: float | None = math.nan
    """None for a failure, NaN for a skip."""
    stats: dict[str, float] | None = None
    samples: list[float] | None = None
    version: str | None = None


@dataclass(frozen=True)
class CellKey:
    benchmark: str
    params: str
    environment: str


@dataclass(frozen=True)
class CellChange:
    key: CellKey
    before: StoredValue
    after: StoredValue
    mark: str
    """A key of `MEANINGS`."""

    @property
    def ratio(self) -> float:
        old, new = self.before.value, self.after.value
        if old is None or new is None:
            return math.nan
        if old == 0:
            return 1.0 if new == 0 else new * math.inf
        return new / old


IsLower = Callable[[float, StoredValue, StoredValue], bool]
"""asv's own test: whether the first value is below the second by a factor, and significantly."""


def judge(
    before: dict[CellKey, StoredValue],
    after: dict[CellKey, StoredValue],
    benchmarks: Mapping[str, dict[str, Any]],
    *,
    factor: float,
    is_lower: IsLower,
    on_cpu: bool,
) -> list[CellChange]:
    """Leave out what both commits skipped."""
    changes, controls = {}, {}
    for key in sorted(before | after, key=lambda key: key.benchmark):
        old, new = before.get(key, StoredValue()), after.get(key, StoredValue())
        if all(side.value is not None and math.isnan(side.value) for side in (old, new)):
            continue
        rule = Rule.of(key.benchmark, benchmarks, on_cpu=on_cpu)
        lower = partial(is_lower, max(factor, rule.least_factor))
        mark = _mark(old, new, rule.higher_is_better, lower)
        changes[key] = CellChange(key, old, new, mark)
        if rule.control:
            controls[key] = replace(key, benchmark=rule.control)
    return [
        replace(change, mark="~")
        if change.mark in ("+", "-")
        and key in controls
        and changes.get(controls[key], change).mark == ""
        else change
        for key, change in changes.items()
    ]


def _mark(
    old: StoredValue,
    new: StoredValue,
    higher_is_better: bool,
    lower: Callable[[StoredValue, StoredValue], bool],
) -> str:
    if old.version and new.version and old.version != new.version:
        return "x"
    if new.value is None:
        return "x" if old.value is None else "!"
    if old.value is None:
        return "x" if math.isnan(new.value) else "*"
    if math.isnan(old.value) or math.isnan(new.value):
        return "x"

    fell, rose = ("+", "-") if higher_is_better else ("-", "+")
    return fell if lower(new, old) else rose if lower(old, new) else ""


def excused(change: CellChange, journals: Journals, traits: Mapping[str, Any]) -> CellChange:
    """Put a change that the host's clock shows on a GPU down to the host, if a baseline has it."""
    case, method = case_and_method(change)
    if change.mark not in ("+", "-") or tracked_by(method).exact:
        return change
    old, new = (own.cases.get(case) for own in journals[change.key.environment])
    if not (old and new and all(m.status == "ok" and derive.is_sound(m) for m in (old, new))):
        return change
    if not (new.wall_clock or traits.get("host_clock")):
        return change
    time = derive.latency if new.wall_clock else derive.host_cost
    if not (time(old) and time(new)):
        return change
    ratio = median(time(new)) / median(time(old))
    # Our own time must have gone the way of the metric, and far enough to have a direction.
    agrees = ratio > _LEAST_MOVE if change.mark == "+" else ratio < 1 / _LEAST_MOVE
    moved = agrees and control_moved(ratio, [old], [new], host_cost=not new.wall_clock)
    return replace(change, mark="~") if moved else change


def case_and_method(change: CellChange) -> tuple[str, str]:
    suite, _, method = change.key.benchmark.rpartition(".")
    return suite + (change.key.params or "()"), method
