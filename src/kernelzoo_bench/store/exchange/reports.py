"""The JSON reports of pytest-benchmark, Google Benchmark and NVBench."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from . import cells
from .points import BadInput, Point, label

Report = Mapping[str, Any]

_NVBENCH_TIMES = ("nv/cold/time/gpu", "nv/batch/time/gpu", "nv/cpu_only/time/cpu")


def read_report(path: Path, report: Any, kind: str | None, notes: list[str]) -> list[Point]:
    keys = report.keys() if isinstance(report, dict) else ()
    kind = kind or next((name for name, (key, _) in FORMATS.items() if key in keys), None)
    if kind is None:
        raise BadInput(f"{path} is JSON, but not a report of {', '.join(FORMATS)}")
    points: list[Point] = []
    try:
        points.extend(FORMATS[kind][1](path, report, notes))
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        problem = f"has no {error}" if isinstance(error, KeyError) else f"is malformed ({error})"
        raise BadInput(
            f"{path} is not as {kind} writes it: entry {len(points) + 1} {problem}"
        ) from None
    return points


def _time(value: object) -> float:
    if not 0 <= (seconds := float(value)) < math.inf:  # type: ignore[arg-type]
        raise ValueError(f"a time is {value}")
    return seconds


def _pytest_benchmark(path: Path, report: Report, notes: list[str]) -> Iterator[Point]:
    about = report.get("commit_info") or {}
    # The results of a changed working tree are not those of its commit.
    known = re.fullmatch("[0-9a-f]{7,}", str(about.get("id"))) and not about.get("dirty")
    date_ms = cells.date_reader([])(about["time"]) if known and about.get("time") else None
    for entry in report["benchmarks"]:
        file, *names = entry["fullname"].partition("[")[0].split("::")
        params, stats = entry.get("params") or {}, entry["stats"]
        # It stores an object as its repr, which may hold an address. The test's id does not.
        if any("UNSERIALIZABLE" in str(own) or " at 0x" in str(own) for own in params.values()):
            params = {"case": entry["param"]}
        yield Point(
            f"{path}, {entry['fullname']}",
            ".".join([*Path(file).with_suffix("").parts, *names]),
            {name: label(value) for name, value in params.items()},
            _time(stats["median"]),
            "seconds",
            commit=about["id"] if known else "",
            date_ms=date_ms,
            quartiles=(_time(stats["q1"]), _time(stats["q3"])),
        )


def _google_benchmark(path: Path, report: Report, notes: list[str]) -> Iterator[Point]:
    """Repetitions are the samples. Their aggregates count only if they were left out."""
    runs = defaultdict(list)
    for entry in report["benchmarks"]:
        if entry.get("aggregate_name") not in ("BigO", "RMS"):
            runs[entry.get("run_name") or entry["name"]].append(entry)
    for run, entries in runs.items():
        samples = [own for own in entries if own.get("run_type") != "aggregate"]
        samples = samples or [own for own in entries if own["aggregate_name"] == "median"]
        name, *parts = re.split(r"/(?![^<]*>)", run)
        params = {}
        for number, part in enumerate(parts, 1):
            key, colon, value = part.partition(":")
            params[key if colon else f"arg{number}"] = label(value if colon else part)
        where = f"{path}, {run}"
        if any(own.get("error_occurred") or own.get("skipped") for own in samples):
            failed = any(own.get("error_occurred") for own in samples)
            yield Point(where, name, params, None if failed else math.nan, "seconds")
            continue
        times = [_time(own["real_time"]) * cells.base_unit(own["time_unit"])[1] for own in samples]
        low, _, high = quantiles(times, method="inclusive") if len(times) > 1 else (0, 0, 0)
        yield Point(
            where, name, params, median(times), "seconds", quartiles=(low, high) if high else None
        )
    notes.append(f"{path}: real_time is taken; cpu_time and counters are not.")


def _nvbench(path: Path, report: Report, notes: list[str]) -> Iterator[Point]:
    devices = {device["id"]: device["name"] for device in report["devices"]}
    for benchmark in report["benchmarks"]:
        for state in benchmark["states"]:
            summaries = {
                summary["tag"]: own["value"]
                for summary in state.get("summaries") or ()
                for own in summary.get("data") or ()
                if own["name"] == "value"
            }
            value, quartiles = math.nan, None
            if not state.get("is_skipped"):
                kind = next(
                    (own for own in _NVBENCH_TIMES if f"{own}/mean" in summaries), _NVBENCH_TIMES[0]
                )
                value = _time(summaries[f"{kind}/mean"])  # Only newer releases have a median.
                if f"{kind}/q1" in summaries:
                    quartiles = _time(summaries[f"{kind}/q1"]), _time(summaries[f"{kind}/q3"])
            yield Point(
                f"{path}, {benchmark['name']} [{state['name']}]",
                benchmark["name"],
                {axis["name"]: label(axis["value"]) for axis in state.get("axis_values") or ()},
                value,
                "seconds",
                machine=devices.get(state.get("device"), ""),
                quartiles=quartiles,
            )


FORMATS: dict[str, tuple[str, Callable[[Path, Report, list[str]], Iterator[Point]]]] = {
    "pytest-benchmark": ("machine_info", _pytest_benchmark),
    "google-benchmark": ("context", _google_benchmark),
    "nvbench": ("devices", _nvbench),
}
"""For each, a key that only its reports have, and its reader."""
