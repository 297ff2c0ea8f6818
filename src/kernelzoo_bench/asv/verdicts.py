"""Decide, for each benchmark of two commits, whether it got better or worse."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from asv import util
from asv.commands.compare import _is_result_better, unroll_result

# Samples of one process agree far better than two processes do. On the host's clock the same
# code moves by tens of percent between processes, so smaller changes say nothing.
_HOST_CLOCK_FACTOR = 1.5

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
    witness: str | None
    """The benchmark that gives this figure without the host's speed, the measured ceiling or a
    rival. If that held still, it was not the package that changed."""

    @classmethod
    def of(cls, name: str, benchmarks: Mapping[str, dict[str, Any]], *, on_cpu: bool) -> Self:
        traits, suite = benchmarks.get(name, {}), name[: name.rfind(".") + 1]
        if on_cpu and traits.get("kernel_case") and traits["unit"] in ("seconds", "x"):
            traits = traits | {"host_clock": True}
            if traits["unit"] == "seconds":
                traits["witness"] = "track_speedup"
        elif (
            traits.get("kernel_case")
            and name.startswith(suite + "track_speedup")
            and "witness" not in benchmarks.get(suite + "track_latency", {})
        ):
            # Device time needs no baseline, and one that waits for the host moves with it.
            traits = traits | {"witness": "track_latency"}
        return cls(
            higher_is_better=bool(traits.get("higher_is_better")),
            least_factor=_HOST_CLOCK_FACTOR if traits.get("host_clock") else 1,
            witness=suite + traits["witness"] if "witness" in traits else None,
        )


@dataclass(frozen=True)
class Side:
    value: float | None = math.nan
    """None for a failure, NaN for a skip."""
    stats: dict[str, float] | None = None
    samples: list[float] | None = None
    version: str | None = None


@dataclass(frozen=True)
class Key:
    benchmark: str
    params: str
    environment: str


@dataclass(frozen=True)
class Verdict:
    key: Key
    before: Side
    after: Side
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


def sides(resultset: Iterable[tuple[Any, ...]]) -> dict[Key, Side]:
    """Read results in the form that `asv continuous` passes them in."""
    return {
        Key(benchmark, name.removeprefix(benchmark), environment): Side(
            value, stat, sample, version
        )
        for benchmark, params, values, stats, samples, version, _, environment in resultset
        for name, value, stat, sample in unroll_result(benchmark, params, values, stats, samples)
    }


def judge(
    before: dict[Key, Side],
    after: dict[Key, Side],
    benchmarks: Mapping[str, dict[str, Any]],
    *,
    factor: float,
    use_stats: bool,
    on_cpu: bool,
) -> list[Verdict]:
    """Leave out what both commits skipped."""
    verdicts, witnesses = {}, {}
    for key in sorted(before | after, key=lambda key: key.benchmark):
        old, new = before.get(key, Side()), after.get(key, Side())
        if util.is_nan(old.value) and util.is_nan(new.value):
            continue
        rule = Rule.of(key.benchmark, benchmarks, on_cpu=on_cpu)
        mark = _mark(old, new, rule.higher_is_better, max(factor, rule.least_factor), use_stats)
        verdicts[key] = Verdict(key, old, new, mark)
        if rule.witness:
            witnesses[key] = replace(key, benchmark=rule.witness)
    return [
        replace(verdict, mark="~")
        if verdict.mark in ("+", "-")
        and key in witnesses
        and verdicts.get(witnesses[key], verdict).mark == ""
        else verdict
        for key, verdict in verdicts.items()
    ]


def _mark(old: Side, new: Side, higher_is_better: bool, factor: float, use_stats: bool) -> str:
    if old.version and new.version and old.version != new.version:
        return "x"
    if new.value is None:
        return "x" if old.value is None else "!"
    if old.value is None:
        return "x" if math.isnan(new.value) else "*"
    if math.isnan(old.value) or math.isnan(new.value):
        return "x"

    def lower(a: Side, b: Side) -> bool:
        spreads = (a.stats, a.samples), (b.stats, b.samples)
        return bool(_is_result_better(a.value, b.value, *spreads, factor, use_stats))

    fell, rose = ("+", "-") if higher_is_better else ("-", "+")
    return fell if lower(new, old) else rose if lower(old, new) else ""
