"""The table that `asv compare` and `asv continuous` print."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from asv import util
from asv.benchmarks import Benchmarks
from asv.commands.compare import _is_result_better, unroll_result
from asv.console import log
from asv_runner.statistics import get_err
from tabulate import tabulate

from ...regression.rules.stored_pair import (
    MEANINGS,
    CellChange,
    CellKey,
    StoredValue,
    excused,
    judge,
)
from ...report.markup import plain, plain_finding
from ...schema.records import is_cpu
from .explanations import explain, read_journals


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
    before = list(resultset_1)
    on_cpu = all(is_cpu(_device(conf, machine)) for machine in {row[6] for row in before})
    changes = judge(
        _stored_values(before),
        _stored_values(resultset_2),
        benchmarks,
        factor=factor,
        is_lower=partial(is_lower, use_stats=use_stats),
        on_cpu=on_cpu,
    )
    journals = read_journals(conf, {(row[6], row[7]) for row in before}, (hash_1, hash_2))
    changes = [excused(v, journals, benchmarks.get(v.key.benchmark, {})) for v in changes]
    if sort == "ratio":
        changes.sort(key=lambda v: math.inf if math.isnan(v.ratio) else -v.ratio)
    several_environments = len({change.key.environment for change in changes}) > 1

    def cells(change: CellChange) -> list[str]:
        key, ratio = change.key, change.ratio
        unit = benchmarks.get(key.benchmark, {}).get("unit")
        return [
            change.mark,
            _show(change.before, unit),
            _show(change.after, unit),
            "n/a" if math.isnan(ratio) else f"{ratio:.2f}",
            key.benchmark + key.params + (f" [{key.environment}]" if several_environments else ""),
        ]

    commits = [
        f"{side} [{commit[:8]}]" + (f" <{name}>" if (name := commit_names.get(commit)) else "")
        for side, commit in (("Before", hash_1), ("After", hash_2))
    ]
    header = ["Change", *commits, "Ratio", "Benchmark (Parameter)"]
    shown = [v for v in changes if not only_changed or v.mark in ("+", "-", "!")]
    groups = {f"{meaning.capitalize()}:": {mark} for mark, meaning in MEANINGS.items()}
    log.flush()
    for title, marks in (groups if split else {"All benchmarks:": set(MEANINGS)}).items():
        if rows := [cells(change) for change in shown if change.mark in marks]:
            print("" if only_changed and not split else f"\n{title}\n")
            print(tabulate(rows, header, tablefmt="github", disable_numparse=True))

    found = explain(journals, changes, on_cpu)
    for finding in found:
        print(f"\n{plain(plain_finding(finding))}")

    counts = Counter(change.mark for change in changes)
    if counts.keys() <= {"x"} and not found:
        raise util.UserError(
            "Nothing could be compared: the commits share no measured benchmark of the same "
            f"version. Measure both with: asv continuous {hash_1[:8]} {hash_2[:8]}"
        )
    tally = [f"{counts[m]} {text}{m and f' ({m})'}" for m, text in MEANINGS.items() if counts[m]]
    print(f"\n{', '.join(tally) or 'Nothing was timed'}. The ratio is after / before.")
    return bool(counts["+"] or counts["!"] or found), bool(counts["-"] or counts["*"])


def _device(conf: Any, machine: str) -> Any:
    return util.load_json(Path(conf.results_dir, machine, "machine.json")).get("device")


def _show(side: StoredValue, unit: str | None) -> str:
    if side.value is None or math.isnan(side.value):
        return "failed" if side.value is None else "n/a"
    spread = get_err(side.value, side.stats) if side.stats else None
    if unit in ("seconds", "bytes"):
        return str(util.human_value(side.value, unit, err=spread))
    suffix = unit if unit in ("x", "%") else ""
    return f"{side.value:.3g}{'' if spread is None else f'±{spread:.1g}'}{suffix}"


def _stored_values(resultset: Iterable[tuple[Any, ...]]) -> dict[CellKey, StoredValue]:
    """Read results in the form that `asv continuous` passes them in."""
    return {
        CellKey(benchmark, name.removeprefix(benchmark), environment): StoredValue(
            value, stat, sample, version
        )
        for benchmark, params, values, stats, samples, version, _, environment in resultset
        for name, value, stat, sample in unroll_result(benchmark, params, values, stats, samples)
    }


def is_lower(factor: float, a: StoredValue, b: StoredValue, *, use_stats: bool) -> bool:
    spreads = (a.stats, a.samples), (b.stats, b.samples)
    return bool(_is_result_better(a.value, b.value, *spreads, factor, use_stats))
