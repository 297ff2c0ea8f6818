"""The rule of `kernelzoo history`: the steps in a series, and whether the code caused them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Literal

from ...schema.comparisons import Cause
from ...schema.metrics import COMPILED_CODE, LATENCIES
from ...schema.records import is_cpu
from ...schema.traces import Trace
from ...stats.change_points import Step
from ...store.results import Result, Results, SeriesId
from ...suite.policy import Policy
from .. import causes, findings
from ..controls import control_moved
from ..trends import Trend, is_derived

StepOutcome = Literal["slower", "faster", "recovered", "environment", "failing"]

_NEAREST_POINTS = 5
_LIBRARIES = ("torch", "triton", "cuda")


@dataclass(frozen=True)
class Change:
    subject: str
    """The case, or the plain benchmark with its parameters."""
    metric: str
    outcome: StepOutcome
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
    trends: dict[SeriesId, Trend] = field(default_factory=dict)


def find_changes(
    results: Results,
    policy: Policy,
    wanted: Callable[[str], bool] = lambda name: True,
    derived: bool = False,
) -> History:
    """`wanted` takes a case's or a benchmark's name. `derived` adds speedups and the like."""
    changes: list[Change] = []
    trends = {}
    for key, series in results.series.items():
        traits = results.benchmarks.get(key.benchmark, {})
        chosen = wanted(key.name) or (traits.get("kernel_case") and wanted(key.case))
        if chosen and (derived or not is_derived(key, traits)):
            trend = trends[key] = Trend(key, series, traits, policy)
            changes += [*_steps(trend), *_failure(trend)]
    lines = defaultdict(list)
    for result in results.results:
        if is_cpu(result.params.get("device")):
            lines[result.machine, result.environment].append(result)
    for line in lines.values():
        changes += _compiled_code(line, wanted)
    judged = sum(trend.long_enough for trend in trends.values())
    return History(changes, judged, len(trends) - judged, trends)


def _steps(trend: Trend) -> Iterator[Change]:
    results, steps, sign = list(trend.points), trend.levels.steps, trend.sign
    # The best level from each step on.
    best = [*accumulate((sign * step.after for step in reversed(steps)), min)][::-1]
    for step, best_since in zip(steps, best, strict=True):
        before = results[max(step.start, step.index - _NEAREST_POINTS) : step.index]
        after = results[step.index : min(step.end, step.index + _NEAREST_POINTS)]
        outside, own = _causes(trend, step, before, after)
        outcome: StepOutcome = "slower" if sign * (step.after - step.before) > 0 else "faster"
        if outside:
            outcome = "environment"
        elif outcome == "slower" and best_since < sign * (step.before + step.after) / 2:
            outcome = "recovered"
        yield Change(
            trend.subject,
            trend.metric,
            outcome,
            before[-1],
            after[0],
            newest=not trend.exact and step.index == len(results) - 1,
            before=step.before,
            after=step.after,
            ratio=step.ratio if min(step.before, step.after) >= 0 else None,
            noise=step.noise,
            causes=(*outside, *own),
            series=trend.key,
        )


def _failure(trend: Trend) -> Iterator[Change]:
    """Only one that still holds is reported, and once for a case's several benchmarks."""
    results = list(trend.series)
    repeated = trend.traits.get("kernel_case") and trend.definition not in LATENCIES
    if trend.points and trend.series[results[-1]] is None and not repeated:
        last_good = results.index(next(reversed(trend.points)))
        last, first = results[last_good : last_good + 2]
        measurement = first.journal.cases.get(trend.key.case)
        why = (findings.failure(measurement.reason),) if measurement else ()
        yield Change(trend.subject, "", "failing", last, first, causes=why, series=trend.key)


def _causes(
    trend: Trend, step: Step, before: list[Result], after: list[Result]
) -> tuple[list[Cause], list[Cause]]:
    """Return what points to the environment, and what changed in the code."""
    moved = _control_moved(trend, step, before, after)
    traces = [result.journal.traces.get(trend.key.case) for result in (before[-1], after[0])]
    found = causes.explain(
        trend.metric, *traces, before=step.before, after=step.after, control_moved=moved
    )
    outside = [*_new_conditions(trend, before, after[0])]
    if moved:
        outside += [c for c in found if c.kind == "machine"] or [causes.MACHINE]
    guesses = ("machine", "same", "host") if outside else ()
    return outside, [cause for cause in found if cause.kind not in guesses]


def _control_moved(
    trend: Trend, step: Step, before: list[Result], after: list[Result]
) -> bool | None:
    if trend.exact or not trend.of_a_case:
        return None
    old, new = (
        [m for result in side if (m := result.journal.cases.get(trend.key.case))]
        for side in (before, after)
    )
    return control_moved(step.ratio, old, new, host_cost=trend.definition.kind == "host_time")


def _new_conditions(trend: Trend, before: list[Result], first: Result) -> Iterator[Cause]:
    """What already varied at the old level is part of its noise, and explains no step."""
    known = [_conditions(trend, result) for result in before]
    for name, now in _conditions(trend, first).items():
        old = {conditions[name] for conditions in known if name in conditions}
        if len(old) == 1 and now not in old:
            yield Cause("environment", name, f"a new {name}: {old.pop()} → {now}")


def _conditions(trend: Trend, result: Result) -> dict[str, str]:
    facts = dict(result.params)
    if run := result.journal.measured_under.get(trend.key.case, result.journal.conditions):
        facts |= {name: run.versions.get(name) for name in _LIBRARIES}
        if not trend.exact:  # Memory and error are the same on every card of a model.
            facts |= {"driver": run.driver, "card": run.card_id}
            facts["power limit"] = run.power_limit_watts
        if not trend.exact and trend.definition.kind != "device_time":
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
                outcome: StepOutcome = "slower" if causes.harms(old, points[-1][1]) else "recovered"
                yield Change(case, COMPILED_CODE.name, outcome, last, first, causes=tuple(harms))
