"""The steps in a history, and whether each is the commit's doing or the environment's."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Literal

from . import causes, findings
from .baselines import baseline_moved
from .causes import Cause
from .policy import COMPILED_CODE, LATENCIES, Policy
from .readings import Reading, is_derived
from .records import is_cpu
from .results import Result, Results, SeriesId
from .steps import Step
from .traces import Trace

Outcome = Literal["slower", "faster", "recovered", "environment", "failing"]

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
    series: SeriesId | None = None
    """None for compiled code."""


@dataclass(frozen=True)
class History:
    changes: list[Change]
    judged: int
    too_short: int
    readings: dict[SeriesId, Reading] = field(default_factory=dict)


def find_changes(
    results: Results,
    policy: Policy,
    wanted: Callable[[str], bool] = lambda name: True,
    derived: bool = False,
) -> History:
    """`wanted` takes a case's or a benchmark's name. `derived` adds speedups and the like."""
    changes: list[Change] = []
    readings = {}
    for key, series in results.series.items():
        traits = results.benchmarks.get(key.benchmark, {})
        chosen = wanted(key.name) or (traits.get("kernel_case") and wanted(key.case))
        if chosen and (derived or not is_derived(key, traits)):
            reading = readings[key] = Reading(key, series, traits, policy)
            changes += [*_steps(reading), *_failure(reading)]
    lines = defaultdict(list)
    for result in results.results:
        if is_cpu(result.params.get("device")):
            lines[result.machine, result.environment].append(result)
    for line in lines.values():
        changes += _compiled_code(line, wanted)
    judged = sum(reading.long_enough for reading in readings.values())
    return History(changes, judged, len(readings) - judged, readings)


def _steps(reading: Reading) -> Iterator[Change]:
    results, steps, sign = list(reading.points), reading.levels.steps, reading.sign
    # The best level from each step on.
    best = [*accumulate((sign * step.after for step in reversed(steps)), min)][::-1]
    for step, best_since in zip(steps, best, strict=True):
        before = results[max(step.start, step.index - _NEAREST_POINTS) : step.index]
        after = results[step.index : min(step.end, step.index + _NEAREST_POINTS)]
        outside, own = _causes(reading, step, before, after)
        outcome: Outcome = "slower" if sign * (step.after - step.before) > 0 else "faster"
        if outside:
            outcome = "environment"
        elif outcome == "slower" and best_since < sign * (step.before + step.after) / 2:
            outcome = "recovered"
        yield Change(
            reading.subject,
            reading.figure,
            outcome,
            before[-1],
            after[0],
            newest=not reading.exact and step.index == len(results) - 1,
            before=step.before,
            after=step.after,
            ratio=step.ratio if min(step.before, step.after) >= 0 else None,
            noise=step.noise,
            causes=(*outside, *own),
            series=reading.key,
        )


def _failure(reading: Reading) -> Iterator[Change]:
    """Only one that still holds is reported, and once for a case's several benchmarks."""
    results = list(reading.series)
    repeated = reading.traits.get("kernel_case") and reading.figure not in LATENCIES
    if reading.points and reading.series[results[-1]] is None and not repeated:
        last_good = results.index(next(reversed(reading.points)))
        last, first = results[last_good : last_good + 2]
        measurement = first.journal.cases.get(reading.key.case)
        why = (findings.failure(measurement.reason),) if measurement else ()
        yield Change(reading.subject, "", "failing", last, first, causes=why, series=reading.key)


def _causes(
    reading: Reading, step: Step, before: list[Result], after: list[Result]
) -> tuple[list[Cause], list[Cause]]:
    """Return what points to the environment, and what changed in the code."""
    moved = _baseline_moved(reading, step, before, after)
    traces = [result.journal.traces.get(reading.key.case) for result in (before[-1], after[0])]
    found = causes.explain(
        reading.figure, *traces, before=step.before, after=step.after, baseline_moved=moved
    )
    outside = [*_new_conditions(reading, before, after[0])]
    if moved:
        outside += [c for c in found if c.kind == "machine"] or [causes.MACHINE]
    guesses = ("machine", "same", "host") if outside else ()
    return outside, [cause for cause in found if cause.kind not in guesses]


def _baseline_moved(
    reading: Reading, step: Step, before: list[Result], after: list[Result]
) -> bool | None:
    if reading.exact or not reading.of_a_case:
        return None
    old, new = (
        [m for result in side if (m := result.journal.cases.get(reading.key.case))]
        for side in (before, after)
    )
    return baseline_moved(step.ratio, old, new, host_cost=reading.figure == "host_cost")


def _new_conditions(reading: Reading, before: list[Result], first: Result) -> Iterator[Cause]:
    """What already varied at the old level is part of its noise, and explains no step."""
    known = [_conditions(reading, result) for result in before]
    for name, now in _conditions(reading, first).items():
        old = {conditions[name] for conditions in known if name in conditions}
        if len(old) == 1 and now not in old:
            yield Cause("environment", name, f"a new {name}: {old.pop()} → {now}")


def _conditions(reading: Reading, result: Result) -> dict[str, str]:
    facts = dict(result.params)
    if run := result.journal.measured_under.get(reading.key.case, result.journal.conditions):
        facts |= {name: run.versions.get(name) for name in _LIBRARIES}
        if not reading.exact:  # Memory and error are the same on every card of a model.
            facts |= {"driver": run.driver, "card": run.card_id}
            facts["power limit"] = run.power_limit_watts
        if not reading.exact and reading.figure != "device_time":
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
