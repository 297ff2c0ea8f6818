"""The steps in a history, and whether each is the commit's doing or the environment's."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any, Literal

from . import causes, findings
from .causes import Cause
from .judgements import FP32_ROUNDING
from .policy import COMPILED_CODE, LATENCIES, TRACKED, Policy, latency_figure
from .records import EAGER, is_cpu
from .results import Result, Results, Series, SeriesId
from .steps import LEAST_POINTS, Step, exact_steps, noisy_steps
from .traces import Trace

Outcome = Literal["slower", "faster", "recovered", "environment", "failing"]

_EXACT_FLOORS = {"peak_memory": 0.0, "error": FP32_ROUNDING}
_NEAREST_POINTS = 5
_LIBRARIES = ("torch", "triton", "cuda")


@dataclass(frozen=True)
class Change:
    subject: str
    """The case, or the plain benchmark with its parameters."""
    figure: str
    outcome: Outcome
    """A regression is "recovered" once a later step has undone at least half of it."""
    last_before: Result
    first_after: Result
    """Any commits between the two were not measured."""
    newest: bool = False
    """Whether only the series' newest point shows it, so that it may yet prove a spike."""
    before: float | None = None
    after: float | None = None
    ratio: float | None = None
    noise: float | None = None
    causes: tuple[Cause, ...] = ()


@dataclass(frozen=True)
class History:
    changes: list[Change]
    judged: int
    too_short: int


def find_changes(
    results: Results,
    policy: Policy,
    wanted: Callable[[str], bool] = lambda name: True,
    derived: bool = False,
) -> History:
    """`wanted` takes a case's or a benchmark's name. `derived` adds speedups and the like."""
    changes: list[Change] = []
    lengths = []
    for key, series in results.series.items():
        traits = results.benchmarks.get(key.benchmark, {})
        chosen = wanted(key.name) or (traits.get("kernel_case") and wanted(key.case))
        if chosen and (derived or not _is_derived(key, traits)):
            reading = _Reading(key, series, traits)
            lengths.append(reading.long_enough)
            changes += [*reading.steps(policy), *reading.failure()]
    lines = defaultdict(list)
    for result in results.results:
        if is_cpu(result.params.get("device")):
            lines[result.machine, result.environment].append(result)
    for line in lines.values():
        changes += _compiled_code(line, wanted)
    return History(changes, sum(lengths), len(lengths) - sum(lengths))


def _is_derived(key: SeriesId, traits: Mapping[str, Any]) -> bool:
    return bool(traits.get("kernel_case")) and key.benchmark.rpartition(".")[2] not in TRACKED


class _Reading:
    """One series, with what its benchmark's traits say about how to read it."""

    def __init__(self, key: SeriesId, series: Series, traits: Mapping[str, Any]) -> None:
        self._key, self._series, self._traits = key, series, traits
        self._of_a_case = bool(traits.get("kernel_case")) and not _is_derived(key, traits)
        self._subject = key.case if self._of_a_case else key.name
        on_cpu = is_cpu(next(iter(series)).params.get("device"))
        self._figure = TRACKED[key.benchmark.rpartition(".")[2]] if self._of_a_case else "value"
        if self._figure == "device_time":
            self._figure = latency_figure(on_cpu, wall_clock="witness" in traits)
        elif self._figure == "value" and traits.get("unit") == "seconds":
            self._figure = "time"
        self._points = {result: value for result, value in series.items() if value is not None}
        values = list(self._points.values())
        # Logarithms need positive figures, and a count that touches zero is not a timing anyway.
        self._exact = self._figure in _EXACT_FLOORS or min(values, default=1) <= 0
        self.long_enough = len(values) >= (2 if self._exact else LEAST_POINTS)

    def steps(self, policy: Policy) -> Iterator[Change]:
        usual = "host_cost" if self._traits.get("host_clock") else "device_time"
        threshold = policy.thresholds.get(self._figure, policy.thresholds[usual])
        results, values = list(self._points), list(self._points.values())
        if self._exact:
            steps = exact_steps(values, threshold, _EXACT_FLOORS.get(self._figure, -math.inf))
        else:
            steps = noisy_steps(values, threshold)
        sign = -1 if self._traits.get("higher_is_better") else 1
        for number, step in enumerate(steps):
            before, after = results[step.start : step.index], results[step.index : step.end]
            outside, own = self._causes(step, before, after)
            outcome: Outcome = "slower" if sign * (step.after - step.before) > 0 else "faster"
            halfway = (step.before + step.after) / 2
            if outside:
                outcome = "environment"
            elif outcome == "slower" and any(
                sign * (s.after - halfway) < 0 for s in steps[number:]
            ):
                outcome = "recovered"
            yield Change(
                self._subject,
                self._figure,
                outcome,
                before[-1],
                after[0],
                newest=not self._exact and step.index == len(values) - 1,
                before=step.before,
                after=step.after,
                ratio=step.ratio if min(step.before, step.after) >= 0 else None,
                noise=step.noise,
                causes=(*outside, *own),
            )

    def failure(self) -> Iterator[Change]:
        """Only one that still holds is reported, and once for a case's several benchmarks."""
        results = list(self._series)
        repeated = self._traits.get("kernel_case") and self._figure not in LATENCIES
        if self._points and self._series[results[-1]] is None and not repeated:
            last_good = results.index(next(reversed(self._points)))
            measurement = results[last_good + 1].journal.cases.get(self._key.case)
            why = (findings.failure(measurement.reason),) if measurement else ()
            last, first = results[last_good : last_good + 2]
            yield Change(self._subject, "", "failing", last, first, causes=why)

    def _causes(
        self, step: Step, before: list[Result], after: list[Result]
    ) -> tuple[list[Cause], list[Cause]]:
        """Return what points to the environment, and what changed in the code."""
        before, after = before[-_NEAREST_POINTS:], after[:_NEAREST_POINTS]
        moved = self._baseline_moved(step, before, after)
        traces = [result.journal.traces.get(self._key.case) for result in (before[-1], after[0])]
        found = causes.explain(
            self._figure, *traces, before=step.before, after=step.after, baseline_moved=moved
        )
        outside = [*self._new_conditions(before, after[0])]
        if moved:
            outside += [c for c in found if c.kind == "machine"] or [causes.MACHINE]
        guesses = ("machine", "same", "host") if outside else ()
        return outside, [cause for cause in found if cause.kind not in guesses]

    def _baseline_moved(self, step: Step, before: list[Result], after: list[Result]) -> bool | None:
        sides = [
            [b for result in side if (b := self._baseline(result))] for side in (before, after)
        ]
        if self._exact or not all(sides):
            return None
        return math.log(median(sides[1]) / median(sides[0])) / math.log(step.ratio) >= 0.5

    def _baseline(self, result: Result) -> float | None:
        """Return the time of eager PyTorch, or of `Tensor.add_`, from the same rounds."""
        measurement = result.journal.cases.get(self._key.case) if self._of_a_case else None
        if measurement is None or EAGER not in measurement.timings:
            return None
        samples = measurement.timings[EAGER].latency_seconds
        samples = measurement.native_call_seconds if self._figure == "host_cost" else samples
        return median(samples) if samples else None

    def _new_conditions(self, before: list[Result], first: Result) -> Iterator[Cause]:
        """What already varied at the old level is part of its noise, and explains no step."""
        known = [self._conditions(result) for result in before]
        for name, now in self._conditions(first).items():
            old = {conditions[name] for conditions in known if name in conditions}
            if len(old) == 1 and now not in old:
                yield Cause("environment", name, f"a new {name}: {old.pop()} → {now}")

    def _conditions(self, result: Result) -> dict[str, str]:
        facts = dict(result.params)
        if run := result.journal.measured_under.get(self._key.case, result.journal.conditions):
            facts |= {name: run.versions.get(name) for name in _LIBRARIES}
            if not self._exact:  # Memory and error are the same on every card of a model.
                facts |= {"driver": run.driver, "card": run.card_id}
                facts["power limit"] = run.power_limit_watts
            if not self._exact and self._figure != "device_time":
                facts["processor"] = run.processor
        facts.pop("ram", None)  # It wanders by a few pages from one boot to the next.
        return {name: str(value) for name, value in facts.items() if value not in (None, "")}


def _compiled_code(line: list[Result], wanted: Callable[[str], bool]) -> Iterator[Change]:
    """Without a GPU, most cases have no series. Their kernels are in the journals all the same."""
    traced: dict[str, list[tuple[Result, Trace]]] = defaultdict(list)
    for result in line:
        for case, trace in result.journal.traces.items():
            if trace.status == "ok" and trace.compiled_for and wanted(case):
                traced[case].append((result, trace))
    for case, points in traced.items():
        for (last, old), (first, new) in pairwise(points):
            if harms := causes.harms(old, new):
                outcome: Outcome = "slower" if causes.harms(old, points[-1][1]) else "recovered"
                yield Change(case, COMPILED_CODE, outcome, last, first, causes=tuple(harms))
