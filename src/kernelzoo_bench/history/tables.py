"""Measurements laid out as tables of plain text, for the terminal, Markdown and the site."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from statistics import geometric_mean, median

from . import figures
from .records import EAGER, OURS, Conditions, Measurement, is_cpu
from .units import significant


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]


def describe(conditions: Conditions) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in conditions.versions.items())
    if is_cpu(conditions.device):
        return f"{conditions.device}. No GPU: these figures are of the portable path. {versions}"
    return f"{conditions.device}, driver {conditions.driver}. {versions}"


def progress(measurement: Measurement) -> str:
    if measurement.status != "ok":
        return f"{measurement.status}: {measurement.reason}"
    return f"{_microseconds(figures.latency(measurement))} µs"


def tables(measurements: list[Measurement]) -> list[Table]:
    """Return one table for each suite."""
    suites = defaultdict(list)
    for measurement in measurements:
        suites[measurement.case.suite].append(measurement)
    return [_table(suite, members) for suite, members in suites.items()]


def _table(suite: str, measurements: list[Measurement]) -> Table:
    timed = [m for m in measurements if m.status == "ok"]
    peers = list(dict.fromkeys(peer for m in timed for peer in figures.peers(m)))

    def latency_of(name: str) -> Callable[[Measurement], str]:
        return lambda m: _microseconds(m.timings[name].latency_seconds) if name in m.timings else ""

    def peak_of(name: str) -> Callable[[Measurement], str]:
        return lambda m: (
            significant(m.timings[name].peak_bytes / 2**20) if name in m.timings else ""
        )

    wall_clock = any(m.wall_clock for m in timed)
    columns: dict[str, Callable[[Measurement], str]] = {
        "wall µs" if wall_clock else "kernel µs": latency_of(OURS),
        **{f"{name} µs": latency_of(name) for name in (EAGER, *peers)},
        "speedup": lambda m: _median(figures.speedup(m), "{:.2f}×"),
        "vs peer": lambda m: _median(figures.speedup_vs_peer(m), "{:.2f}×"),
        "tokens/s": lambda m: _median(figures.token_rate(m), "{:.0f}"),
        "rate": _rate,
        "of ceiling": lambda m: _median(figures.ceiling_share(m), "{:.1f}%"),
        "host µs": lambda m: _microseconds(figures.host_cost(m)),
        "host speedup": lambda m: _median(figures.host_speedup(m), "{:.2f}×"),
        "host / add_": lambda m: _median(figures.native_calls(m), "{:.2f}×"),
        "peak MiB": peak_of(OURS),
        **{f"{name} MiB": peak_of(name) for name in (EAGER, *peers) if wall_clock},
        "error": lambda m: _median(figures.error(m), "{:.1e}"),
    }
    columns = {title: cell for title, cell in columns.items() if any(map(cell, timed))}
    return Table(
        title=suite,
        header=[*measurements[0].case.params, *columns],
        rows=[
            [*map(str, m.case.params.values()), *[f(m) for f in columns.values()]] for m in timed
        ],
        notes=[*(_summary(timed, peer) for peer in peers if len(timed) > 1), *_gaps(measurements)],
    )


def _summary(timed: list[Measurement], peer: str) -> str:
    by_dtype = defaultdict(list)
    for m in timed:
        if peer in m.timings:
            by_dtype[m.case.params.get("dtype", "all")].append(median(figures.speedup(m, peer)))
    parts = [
        f"{dtype} {geometric_mean(ratios):.2f}× (worst {min(ratios):.2f}×)"
        for dtype, ratios in by_dtype.items()
    ]
    return f"Geometric mean speedup over {peer}: {', '.join(parts)}"


def _gaps(measurements: list[Measurement]) -> list[str]:
    """Name every case and peer that has no figure, once for each reason."""
    cases = defaultdict(list)
    for m in measurements:
        label = "(" + ", ".join(map(str, m.case.params.values())) + ")"
        if m.status != "ok":
            cases[f"{m.status.capitalize()}: {m.reason}"].append(label)
        if looped := [name for name, timing in m.timings.items() if timing.looped]:
            cases[f"Timed in a loop, since they wait for the GPU: {', '.join(looped)}"].append(
                label
            )
        for peer, reason in m.absent_peers.items():
            cases[f"Peer {peer} skipped: {reason}"].append(label)
    everything = len(measurements)
    return [
        f"{text} [{'all cases' if len(labels) == everything > 1 else ' '.join(labels)}]"
        for text, labels in cases.items()
    ]


def _rate(measurement: Measurement) -> str:
    seconds = median(figures.latency(measurement))
    if measurement.flops:
        return f"{significant(measurement.flops / seconds / 1e12)} TFLOP/s"
    return f"{significant(measurement.bytes_moved / seconds / 1e9)} GB/s"


def _median(samples: list[float], template: str) -> str:
    return template.format(median(samples)) if samples else ""


def _microseconds(seconds: list[float]) -> str:
    return significant(median(seconds) * 1e6) if seconds else ""
