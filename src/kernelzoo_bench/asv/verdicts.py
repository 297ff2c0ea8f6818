"""The table of `asv compare` and `asv continuous`, which knows where higher is better."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from asv import util
from asv.benchmarks import Benchmarks
from asv.commands.compare import _is_result_better, unroll_result
from asv.console import log
from asv_runner.statistics import get_err
from tabulate import tabulate

# Samples of one process agree far better than two processes do. On the host's clock the same
# code moves by tens of percent between processes, so smaller changes say nothing.
_HOST_CLOCK_FACTOR = 1.5
_MEANINGS = {
    "-": "better",
    "*": "fixed",
    "": "unchanged",
    "+": "worse",
    "!": "newly failing",
    "x": "not comparable",
}


@dataclass(frozen=True)
class _Side:
    value: float | None = math.nan
    stats: dict[str, float] | None = None
    samples: list[float] | None = None
    version: str | None = None


@dataclass(frozen=True)
class _Row:
    mark: str
    before: str
    after: str
    ratio: float
    name: str


def print_table(
    conf: Any,
    hash_1: str,
    hash_2: str,
    factor: float,
    split: bool,
    resultset_1: Iterable[tuple[Any, ...]],
    resultset_2: Iterable[tuple[Any, ...]],
    commit_names: Mapping[str, str | None],
    only_changed: bool = False,
    sort: str = "default",
    use_stats: bool = True,
) -> tuple[bool, bool]:
    """Print the comparison, and return whether anything got worse and whether anything better."""
    benchmarks = Benchmarks.load(conf)
    before, after = _sides(resultset_1), _sides(resultset_2)
    keys = sorted(dict.fromkeys([*before, *after]), key=lambda key: key[0])
    several_environments = len({key[2] for key in keys}) > 1
    rows = []
    compared = 0
    for key in keys:
        old, new = before.get(key, _Side()), after.get(key, _Side())
        if util.is_nan(old.value) and util.is_nan(new.value):
            continue
        benchmark = benchmarks.get(key[0], {})
        name = f"{key[1]} [{key[2]}]" if several_environments else key[1]
        mark = _mark(old, new, benchmark, factor, use_stats)
        unit = benchmark.get("unit")
        rows.append(_Row(mark, _show(old, unit), _show(new, unit), _ratio(old, new), name))
        compared += mark != "x"
    if sort == "ratio":
        rows.sort(key=lambda row: math.inf if math.isnan(row.ratio) else -row.ratio)

    log.flush()
    header = [
        "Change",
        *[
            f"{side} [{commit[:8]}]" + (f" <{ref}>" if (ref := commit_names.get(commit)) else "")
            for side, commit in (("Before", hash_1), ("After", hash_2))
        ],
        "Ratio",
        "Benchmark (Parameter)",
    ]
    shown = [row for row in rows if not only_changed or row.mark in ("+", "-", "!")]
    groups = {f"{meaning.capitalize()}:": {mark} for mark, meaning in _MEANINGS.items()}
    for title, marks in (groups if split else {"All benchmarks:": set(_MEANINGS)}).items():
        if cells := [_cells(row) for row in shown if row.mark in marks]:
            print("" if only_changed and not split else f"\n{title}\n")
            print(tabulate(cells, header, tablefmt="github", disable_numparse=True))
    if not compared:
        raise util.UserError(
            "Nothing could be compared: the commits share no measured benchmark of the same "
            f"version. Measure both with: asv continuous {hash_1[:8]} {hash_2[:8]}"
        )
    counts = Counter(row.mark for row in rows)
    tally = [f"{counts[m]} {text}{m and f' ({m})'}" for m, text in _MEANINGS.items() if counts[m]]
    print(f"\n{', '.join(tally)}. The ratio is after / before.")
    return bool(counts["+"] or counts["!"]), bool(counts["-"] or counts["*"])


def _sides(resultset: Iterable[tuple[Any, ...]]) -> dict[tuple[str, str, str], _Side]:
    return {
        (key, name, environment): _Side(value, stat, sample, version)
        for key, params, values, stats, samples, version, _, environment in resultset
        for name, value, stat, sample in unroll_result(key, params, values, stats, samples)
    }


def _mark(old: _Side, new: _Side, benchmark: dict[str, Any], factor: float, use_stats: bool) -> str:
    if old.version and new.version and old.version != new.version:
        return "x"
    if old.value is None or new.value is None:
        if new.value is None:
            return "" if old.value is None else "!"
        return "x" if math.isnan(new.value) else "*"
    if math.isnan(old.value) or math.isnan(new.value):
        return "x"
    if benchmark.get("host_clock"):
        factor = max(factor, _HOST_CLOCK_FACTOR)

    def lower(a: _Side, b: _Side) -> bool:
        spreads = (a.stats, a.samples), (b.stats, b.samples)
        return bool(_is_result_better(a.value, b.value, *spreads, factor, use_stats))

    fell, rose = ("+", "-") if benchmark.get("higher_is_better") else ("-", "+")
    return fell if lower(new, old) else rose if lower(old, new) else ""


def _ratio(old: _Side, new: _Side) -> float:
    if old.value is None or new.value is None:
        return math.nan
    if old.value == 0:
        return 1.0 if new.value == 0 else new.value * math.inf
    return new.value / old.value


def _show(side: _Side, unit: str | None) -> str:
    if side.value is None or math.isnan(side.value):
        return "failed" if side.value is None else "n/a"
    spread = get_err(side.value, side.stats) if side.stats else None
    if unit in ("seconds", "bytes"):
        return str(util.human_value(side.value, unit, err=spread))
    suffix = unit if unit in ("x", "%") else ""
    return f"{side.value:.3g}{'' if spread is None else f'±{spread:.1g}'}{suffix}"


def _cells(row: _Row) -> list[str]:
    ratio = "n/a" if math.isnan(row.ratio) else f"{row.ratio:.2f}"
    return [row.mark, row.before, row.after, ratio, row.name]
