"""Steps of a known size, put into made-up series and into a public history."""

import csv
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from tabulate import tabulate

from kernelzoo_bench.stats.change_points import Step, Values, noisy_steps
from kernelzoo_bench.suite.policy import THRESHOLDS


def _events(draw: np.random.Generator, count: int, chance: float = 0.06) -> Values:
    return (draw.random(count) < chance).astype(float)


# What each kind adds to the logarithms of n points, beside normal noise of the spread s.
NOISES: dict[str, Callable[[np.random.Generator, int, float], Values]] = {
    "normal": lambda draw, n, s: np.zeros(n),
    "heavy tails": lambda draw, n, s: draw.standard_t(3, n) * s,
    "spikes": lambda draw, n, s: _events(draw, n) * draw.exponential(8 * s, n),
    "bad days": lambda draw, n, s: _events(draw, n) * draw.exponential(0.1, n),
    "two hosts": lambda draw, n, s: _events(draw, n, 0.25) * 4 * s,
    "two cards": lambda draw, n, s: _events(draw, n, draw.uniform(0.1, 0.5)) * draw.normal(0, 0.2),
    "drift": lambda draw, n, s: draw.normal(0, 0.4 * s, n).cumsum(),
    "old steps": lambda draw, n, s: (
        _events(draw, n) * (np.arange(n) < n - 3) * draw.normal(0, 0.2, n)
    ).cumsum(),
    "all at once": lambda draw, n, s: sum(
        (NOISES[kind](draw, n, s) for kind in ("bad days", "two cards", "old steps")), np.zeros(n)
    ),
}
_LIGER_CARD = "NVIDIA H100 80GB HBM3"


def _steps(series: Sequence[float]) -> list[Step]:
    return noisy_steps(series, THRESHOLDS["device_time"])


def alarms(many: Sequence[Sequence[float]], rise: float) -> int:
    """Count the series whose newest point is called slower, once it has been raised."""
    found = (_steps([*series[:-1], series[-1] * (1 + rise)]) for series in many)
    return sum(
        any(step.index == len(series) - 1 and step.ratio > 1 for step in steps)
        for series, steps in zip(many, found, strict=True)
    )


def made_up(noise: str, count: int, seed: int = 0) -> list[list[float]]:
    """Series of 20 to 30 points, whose spreads lie between 0.1% and 5%."""
    draw = np.random.default_rng(seed)
    spreads = np.exp(draw.uniform(np.log(0.001), np.log(0.05), count))
    return [
        np.exp(draw.normal(0, spread, n) + NOISES[noise](draw, n, spread)).tolist()
        for spread, n in zip(spreads, draw.integers(20, 31, count), strict=True)
    ]


def small_steps(rise: float, count: int, seed: int = 0) -> int:
    """Count the series of 100 points and 2% noise in which a step is found, near their middle."""
    draw, found = np.random.default_rng(seed), 0
    for _ in range(count):
        series = np.exp(draw.normal(0, 0.02, 100)) * (1 + rise * (np.arange(100) >= 50))
        rises = [step.index for step in _steps(series.tolist()) if step.ratio > 1]
        found += any(not rise or abs(index - 50) <= 10 for index in rises)
    return found


def synthetic(count: int = 2000) -> bool:
    rows = [
        [noise, *(100 * alarms(made_up(noise, count), rise) / count for rise in (0, 0.1, 0.3))]
        for noise in NOISES
    ]
    print(
        tabulate(
            rows, ["% called slower at the newest point", "no step", "10%", "30%"], floatfmt=".1f"
        )
    )
    none, small = (100 * small_steps(rise, count) / count for rise in (0, 0.03))
    print(f"In 2% noise, a 3% step halfway is found in {small:.1f}% of series.")
    print(f"With no step, a rise is found in {none:.1f}%.")
    return none <= 1


def liger_series(folder: Path) -> list[list[float]]:
    """Return the timings that have at least 20 points on one model of card, oldest commit first."""
    with (folder / "runs.csv").open(newline="") as file:
        runs = [row["run"] for row in csv.DictReader(file) if row["gpu"] == _LIGER_CARD]
    series: dict[tuple[str, ...], dict[str, float]] = defaultdict(dict)
    with (folder / "measurements.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            if row["metric"] == "speed":
                key = tuple(row[name] for name in ("kernel", "provider", "mode", "x", "config_id"))
                series[key][row["run"]] = float(row["p50"])
    ordered = ([values[run] for run in runs if run in values] for values in series.values())
    return [values for values in ordered if len(values) >= 20]


def liger(folder: Path) -> bool:
    many = liger_series(folder)
    none, small, large = (alarms(many, rise) for rise in (0, 0.1, 0.3))
    print(f"Of {len(many)} series, a step on the newest point is caught in {small} at 10% and in")
    print(f"{large} at 30%. With no step, {none} raise an alarm.")
    return none <= 2 and small >= 105 and large >= 125
