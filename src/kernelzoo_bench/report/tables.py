"""Measurements laid out as tables of plain text, for the terminal, Markdown and the site."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean, median

from ..schema import derive
from ..schema.metrics import METRICS
from ..schema.records import EAGER, OURS, Conditions, Measurement, Timing, is_cpu
from ..schema.units import significant, size

CellText = Callable[[Measurement], str]

_KIND_ORDER = {"speedup": 1, "rate": 2, "host_time": 3, "memory": 4, "accuracy": 5}
_SCALES = {"seconds": 1e6, "bytes": 2**-20}
"""To microseconds and MiB."""
_TEMPLATES = {"x": "{:.2f}×", "%": "{:.1f}%", "tokens/s": "{:.0f}", "relative": "{:.1e}"}


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]


def describe(conditions: Conditions) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in conditions.versions.items())
    if is_cpu(conditions.device):
        return f"{conditions.device}. No GPU: these results are of the portable path. {versions}"
    return f"{conditions.device}, driver {conditions.driver}. {versions}"


def progress(measurement: Measurement) -> str:
    if measurement.status != "ok":
        return f"{measurement.status}: {measurement.reason}"
    rival, earlier = derive.fastest_peer(measurement) or EAGER, measurement.peers_from
    speedup = _text(derive.speedup(measurement, rival), "x")
    parts = [
        f"{_text(derive.latency(measurement), 'seconds')} µs",
        speedup and f"{speedup} {rival}" + (f" at {earlier}" if earlier else ""),
    ]
    if lone := _text(derive.lone_latency(measurement), "seconds"):
        parts.append(f"lone {lone} µs")
    parts += [f"peak {size(measurement.timings[OURS].peak_bytes)}", measurement.caveat]
    return ", ".join(filter(None, parts))


def tables(measurements: list[Measurement]) -> list[Table]:
    """Return one table for each suite."""
    suites = defaultdict(list)
    for measurement in measurements:
        suites[measurement.case.suite].append(measurement)
    return [_table(suite, members) for suite, members in suites.items()]


def _table(suite: str, measurements: list[Measurement]) -> Table:
    timed = [m for m in measurements if m.status == "ok"]
    peers = list(dict.fromkeys(peer for m in timed for peer in derive.peers(m)))

    columns = _columns(peers, wall_clock=any(m.wall_clock for m in timed))
    columns = {title: cell for title, cell in columns.items() if any(map(cell, timed))}
    return Table(
        title=suite,
        header=[*measurements[0].case.params, *columns],
        rows=[
            [*map(str, m.case.params.values()), *[f(m) for f in columns.values()]] for m in timed
        ],
        notes=[*(_summary(timed, peer) for peer in peers if len(timed) > 1), *_gaps(measurements)],
    )


def _columns(peers: list[str], wall_clock: bool) -> dict[str, CellText]:
    """A column for each metric, and beside some of them what helps to read it."""

    def of(name: str, unit: str, samples: Callable[[Timing], list[float]]) -> CellText:
        return lambda m: _text(samples(t), unit) if (t := derive.all_timings(m).get(name)) else ""

    def latency_of(name: str) -> CellText:
        return of(name, "seconds", lambda timing: timing.latency_seconds)

    others = (EAGER, *peers)
    columns = {"wall µs" if wall_clock else "kernel µs": latency_of(OURS)}
    columns |= {f"{name} µs": latency_of(name) for name in others}
    beside: dict[str, dict[str, CellText]] = {
        "tokens/s": {"rate": _rate},
        "host µs": {"host speedup": partial(_cell, derive.host_speedup, "x")},
        "peak MiB": {
            f"{n} MiB": of(n, "bytes", lambda t: [t.peak_bytes]) for n in others if wall_clock
        },
    }
    for metric in sorted(METRICS, key=lambda metric: _KIND_ORDER.get(metric.kind, 0)):
        if metric.column and metric.samples:
            columns[metric.column] = partial(_cell, metric.samples, metric.unit)
            columns |= beside.get(metric.column, {})
    return columns


def _cell(
    samples: Callable[[Measurement], list[float]], unit: str, measurement: Measurement
) -> str:
    return _text(samples(measurement), unit)


def _summary(timed: list[Measurement], peer: str) -> str:
    by_dtype = defaultdict(list)
    for m in timed:
        if peer in derive.peers(m):
            by_dtype[m.case.params.get("dtype", "all")].append(median(derive.speedup(m, peer)))
    parts = [
        f"{dtype} {geometric_mean(ratios):.2f}× (worst {min(ratios):.2f}×)"
        for dtype, ratios in by_dtype.items()
    ]
    return f"Geometric mean speedup over {peer}: {', '.join(parts)}"


def _gaps(measurements: list[Measurement]) -> list[str]:
    """Name every case and peer that has no value, once for each reason."""
    cases = defaultdict(list)
    for m in measurements:
        label = "(" + ", ".join(map(str, m.case.params.values())) + ")"
        if m.status != "ok":
            cases[f"{m.status.capitalize()}: {m.reason}"].append(label)
        if m.caveat:
            cases[f"Caveat: {m.caveat}"].append(label)
        if m.peers_from:
            earlier = ", ".join(peer for peer in derive.peers(m) if peer not in m.timings)
            where = f"From turns with ours at {m.peers_from}, where ours was as fast"
            cases[f"{where}: {earlier}"].append(label)
        if looped := [name for name, timing in derive.all_timings(m).items() if timing.looped]:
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
    seconds = median(derive.latency(measurement))
    if measurement.flops:
        return f"{significant(measurement.flops / seconds / 1e12)} TFLOP/s"
    moved = measurement.bytes_moved
    return f"{significant(moved / seconds / 1e9)} GB/s" if moved else ""


def _text(samples: list[float], unit: str) -> str:
    if not samples:
        return ""
    if unit in _TEMPLATES:
        return _TEMPLATES[unit].format(median(samples))
    return significant(median(samples) * _SCALES.get(unit, 1))
