"""The verdict of `asv compare` on the real runs in results/, with and without a slowdown put in."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

from tabulate import tabulate

from kernelzoo_bench.asv.project import load_project
from kernelzoo_bench.asv.sources import source_of
from kernelzoo_bench.regression import causes
from kernelzoo_bench.regression.history.shifts import SuiteShifts
from kernelzoo_bench.regression.history.source import load
from kernelzoo_bench.regression.history.staircase import Staircase
from kernelzoo_bench.regression.history.tracks import Track
from kernelzoo_bench.regression.history.trends import Trend
from kernelzoo_bench.store.results import Result

_CONFIG = Path(__file__).parents[1] / "asv.conf.json"
_SIZES = {True: (0.03, 0.04, 0.05), False: (0.05, 0.06, 0.08)}
"""On one card, and on two."""


@dataclass(frozen=True)
class Repeat:
    """Two runs of one case whose kernels have the same machine code."""

    track: Track
    staircase: Staircase
    base: Result
    head: Result

    @property
    def on_one_card(self) -> bool:
        return self.staircase.scales.on_one_card(self.base, self.head)

    def verdict_with(self, rise: float) -> str:
        """Head becomes the newest run, and that much slower, in its trace too."""
        trend = self.staircase.trend
        series = dict(
            itertools.takewhile(lambda own: own[0] is not self.head, trend.series.items())
        )
        series[self.head] = trend.points[self.head] * (1 + rise)
        own = Trend(trend.key, series, trend.traits, self.track.policy, self.track.branch.line)
        traces, case = self.head.journal.traces, trend.key.case
        slowed = [replace(k, seconds=(k.seconds or 0) * (1 + rise)) for k in traces[case].kernels]
        with patch.dict(traces, {case: replace(traces[case], kernels=slowed)}):
            return Staircase(own, SuiteShifts([], [])).between(self.base, self.head).verdict


def repeats(metric: str) -> Iterator[Repeat]:
    for track in load(source_of(load_project(_CONFIG))).tracks:
        for key, staircase in track.staircases.items():
            points = staircase.trend.points if staircase.trend.metric == metric else ()
            for base, head in itertools.combinations(points, 2):
                traces = [side.journal.traces.get(key.case) for side in (base, head)]
                traced = all(trace and trace.status == "ok" for trace in traces)
                same_kernels = traced and not causes.kernel_changes(*traces)
                # Runs of one package are never slower, whatever they measure.
                one_package = staircase.scales.code(base, head) == "identical"
                if same_kernels and not (track.on_cpu or one_package):
                    yield Repeat(track, staircase, base, head)


def verdicts(pairs: list[Repeat]) -> Counter[str]:
    """Each pair is judged in the whole history, and as it was when head was the newest run."""
    whole = [pair.staircase.between(pair.base, pair.head).verdict for pair in pairs]
    alarms = {"slower", "faster"}
    then = [pair.verdict_with(0) for pair in pairs]
    return Counter(old if old in alarms else now for now, old in zip(whole, then, strict=True))


def caught(pairs: list[Repeat], rise: float) -> int:
    return sum(pair.verdict_with(rise) == "slower" for pair in pairs)


def run() -> bool:
    device, rows, fine = list(repeats("device_time")), [], True
    for one_card, sizes in _SIZES.items():
        pairs = [pair for pair in device if pair.on_one_card == one_card]
        counts, hits = verdicts(pairs), [caught(pairs, size) for size in sizes]
        found = ", ".join(f"{size:.0%}: {count}" for size, count in zip(sizes, hits, strict=True))
        rows.append(["one" if one_card else "two", len(pairs), dict(counts), found])
        fine &= not counts["slower"] + counts["faster"]
        fine &= not one_card or sum(hits) >= 0.9 * len(sizes) * len(pairs)
    print(tabulate(rows, ["cards", "pairs", "device time, as stored", "caught with a slowdown of"]))
    wall = verdicts(list(repeats("wall_time")))
    print(f"Wall time, as stored: {dict(wall)}")
    return fine and not wall["slower"] + wall["faster"]
