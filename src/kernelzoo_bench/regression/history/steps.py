"""Every change along one branch on one machine: steps, failures, and harm to the compiled code."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

from ...schema.comparisons import Cause
from ...schema.metrics import COMPILED_CODE, LATENCIES
from ...schema.records import NOT_REQUESTED, is_cpu
from ...schema.traces import Trace
from ...store.results import Result, Results, SeriesId
from ...suite.policy import Policy
from .. import causes, findings
from .branches import Branch
from .evidence import SHARED, Judged
from .shifts import SuiteShifts
from .staircase import Staircase
from .trends import Trend

StepOutcome = Literal[
    "slower", "faster", "recovered", "environment", "upgrade", "undecided", "failing", "skipped"
]
EVERYTHING_FAILED = findings.failure("everything in this run failed")


@dataclass(frozen=True)
class Change:
    subject: str
    """The case, or the plain benchmark with its parameters."""
    metric: str
    outcome: StepOutcome
    """A regression is "recovered" once too little of it is left to count."""
    last_before: Result | None
    """None for a case that has never run."""
    first_after: Result
    newest: bool = False
    """Whether only the series' newest point shows it, so that it may yet prove a spike."""
    before: float | None = None
    after: float | None = None
    ratio: float | None = None
    noise: float | None = None
    causes: tuple[Cause, ...] = ()
    series: SeriesId | None = None
    """None for compiled code."""
    remaining: float | None = None
    """The ratio that is left of a regression that was partly undone."""
    merged: bool = False
    """Whether it is on a branch that was merged. What it did to this one shows at the merge."""


def staircases_of(results: Results, branch: Branch, policy: Policy) -> dict[SeriesId, Staircase]:
    """They do their work only when they are asked."""
    trends = [
        Trend(key, series, results.traits(key), policy, branch.line)
        for key, series in results.series.items()
    ]
    shifts = SuiteShifts(results.results, trends)
    return {trend.key: Staircase(trend, shifts) for trend in trends}


def find_changes(
    results: Results, branch: Branch, staircases: dict[SeriesId, Staircase]
) -> list[Change]:
    line = [result for result in results.results if result.commit in branch.line]
    changes, ended = [], {}
    for staircase in staircases.values():
        changes += [*_steps(staircase), *_merged_steps(staircase, branch)]
        trend = staircase.trend
        ending = None if trend.derived else _ending(trend, line, results)
        # A case's benchmarks all end together, and its latency speaks for them.
        case = trend.subject, trend.key.version
        if ending and (trend.definition in LATENCIES or case not in ended):
            ended[case] = ending
    if line and is_cpu(line[-1].params.get("device")):
        changes += _compiled_code(line)
    return changes + _with_total_failures(list(ended.values()), results)


def _change(staircase: Staircase, step: Judged) -> Change:
    assert step.outcome != "unchanged"
    trend, first = staircase.trend, step.after.results[0]
    return Change(
        trend.subject,
        trend.metric,
        step.outcome,
        step.before.results[-1],
        first,
        newest=not trend.exact and first is next(reversed(trend.points), None),
        before=step.before.value,
        after=step.after.value,
        ratio=step.ratio,
        noise=trend.levels.noise or 0,
        causes=staircase.scales.causes(step),
        series=trend.key,
    )


def _steps(staircase: Staircase) -> Iterator[Change]:
    trend = staircase.trend
    for number, step in enumerate(staircase.steps):
        if step.verdict == "unchanged":
            continue
        change = _change(staircase, step)
        if step.outcome == "slower":
            old, new, best = step.before.value, step.after.value, _best_since(staircase, number)
            if not trend.remains(old, new, best):
                change = replace(change, outcome="recovered")
            elif trend.remains(best, new, new) and trend.worsening(best, new) > 0 < old:
                change = replace(change, remaining=best / old)
        yield change


def _best_since(staircase: Staircase, number: int) -> float:
    """Return the best level from a step on, without what the machine has added or taken since."""
    step, drift = staircase.steps[number], 1.0
    levels = [step.after.value]
    for later, level in zip(
        staircase.steps[number + 1 :], staircase.levels[number + 2 :], strict=True
    ):
        # When a suite-wide regression is reverted, that too leads back to a level seen before.
        if (
            later.outcome in ("environment", "upgrade")
            and SHARED not in step.remarks
            and not staircase.trend.exact
        ):
            drift *= later.ratio or 1
        else:
            levels.append(level.value / drift)
    return min(levels, key=lambda value: staircase.trend.sign * value)


def _merged_steps(staircase: Staircase, branch: Branch) -> Iterator[Change]:
    """Each commit of a merged branch is held against the nearest measured one that it builds on."""
    trend = staircase.trend
    if not trend.merged:
        return
    measured = {result.commit: result for result in trend.values}
    for result in trend.merged:
        parent = branch.parents.get(result.commit)
        while parent and parent not in measured:
            parent = branch.parents.get(parent)
        if parent and (step := staircase.between(measured[parent], result)).moved:
            yield replace(_change(staircase, step), merged=True)


def _ending(trend: Trend, line: list[Result], results: Results) -> Change | None:
    """Report a series that fails or is skipped in the last run that came to it."""
    last = next(reversed(trend.points), None)
    first: Result | None = None
    outcome: StepOutcome | None = None
    why = ""
    for result in reversed(line):
        if result is last or trend.series.get(result) is not None:
            break
        if state := absence(trend.key, result, results, has_run=bool(last)):
            if outcome not in (None, state[0]):
                break
            first, outcome, why = result, state[0], why or state[1]
    if not (first and outcome) or (outcome == "skipped" and not last):
        return None
    reasons = (findings.failure(why),) if why else ()
    return Change(trend.subject, "", outcome, last, first, causes=reasons, series=trend.key)


def absence(
    key: SeriesId, result: Result, results: Results, has_run: bool
) -> tuple[Literal["failing", "skipped"], str] | None:
    """Say why a run has no value in a series. Return None if it has one, or did not try."""
    series = results.series.get(key, {})
    if series.get(result) is not None:
        return None
    measured = result.journal.cases.get(key.case)
    if measured and key.version not in (None, measured.case.version):
        measured = None
    if result in series:
        wrong = "a wrong result: " if measured and measured.status == "wrong" else ""
        return "failing", wrong + measured.reason if measured else ""
    if measured and measured.status == "skipped" and measured.reason != NOT_REQUESTED:
        if has_run and measured.lacks_its_op:
            return "failing", f"no longer runs: {measured.reason}"
        return "skipped", measured.reason
    return ("skipped", "") if not measured and result in results.passed_over.get(key, ()) else None


def all_failed(result: Result, results: Results) -> bool:
    values = [series[result] for series in results.series.values() if result in series]
    return len(values) > 1 and all(value is None for value in values)


def _with_total_failures(endings: list[Change], results: Results) -> list[Change]:
    """A run in which nothing worked has one cause, whatever each case says."""
    runs = {change.first_after for change in endings if change.outcome == "failing"}
    ruined = {result for result in runs if all_failed(result, results)}
    return [
        replace(change, causes=(EVERYTHING_FAILED, *change.causes))
        if change.outcome == "failing" and change.first_after in ruined
        else change
        for change in endings
    ]


def _compiled_code(line: list[Result]) -> Iterator[Change]:
    """Without a GPU, most cases have no series. Their kernels are in the journals all the same."""
    traced: dict[str, list[tuple[Result, Trace]]] = defaultdict(list)
    for result in line:
        for case, trace in result.journal.traces.items():
            if trace.status == "ok" and trace.compiled_for:
                traced[case].append((result, trace))
    for case, points in traced.items():
        for (last, old), (first, new) in pairwise(points):
            if harms := causes.harms(old, new):
                outcome: StepOutcome = "slower" if causes.harms(old, points[-1][1]) else "recovered"
                outcome = outcome if last.setting == first.setting else "upgrade"
                yield Change(case, COMPILED_CODE.name, outcome, last, first, causes=tuple(harms))
