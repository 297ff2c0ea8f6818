"""Find the commit that brought a regression, by checking commits against the good one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...schema.comparisons import Comparison
from ...schema.errors import UserError
from ...schema.records import CaseId
from ..findings import Finding
from .checker import Checker
from .result import CheckResult

Check = Callable[[str, str, Sequence[CaseId]], CheckResult]

_FOLLOWED_CASES = 3
_BROKEN = ("wrong", "failing")


@dataclass(frozen=True)
class Bisection:
    overall: CheckResult
    """The last commit against the good one."""
    suspects: list[str]
    """Oldest first. None if there is no regression, and several if some could not be judged."""
    last_step: CheckResult | None = None
    """The last suspect against the commit before the first."""
    confirmed: bool = False
    """Whether that step fails a check by itself. If not, the regression crept in."""


def bisect_range(checker: Checker, good: str, bad: str, cases: Sequence[CaseId]) -> Bisection:
    repository = checker.project.repository
    good, bad = map(repository.commit, (good, bad))
    if good == bad or good not in repository.ancestors(bad):
        raise UserError(f"GOOD, {good[:8]}, is not among the commits before BAD, {bad[:8]}")
    # A commit that leaves the package alone cannot change a metric.
    commits = repository.line(f"{good}..{bad}", checker.project.source_paths)
    return bisect(checker, good, commits or [bad], cases, checker.say)


def bisect(
    check: Check, good: str, commits: list[str], cases: Sequence[CaseId], say: Callable[[str], None]
) -> Bisection:
    """`commits` follow `good` in order, and end with the bad one."""
    overall = check(good, commits[-1], cases)
    if overall.exit_code != 1:
        return Bisection(overall, [])
    # Other findings may have other culprits, so the search follows the gravest alone.
    return follow(check, good, commits, overall, overall.findings[0], say)


def follow(
    check: Check,
    good: str,
    commits: list[str],
    overall: CheckResult,
    finding: Finding,
    say: Callable[[str], None],
) -> Bisection:
    """Find the commit behind one finding of `overall`."""
    by_name = {str(comparison.case): comparison for comparison in overall.comparisons}
    targets = [by_name[name] for name in finding.cases[:_FOLLOWED_CASES]]
    metrics, followed = finding.metrics, [target.case for target in targets]
    line, low, high, unclear = [good, *commits], 0, len(commits), set[int]()
    last_step = overall
    while untried := [place for place in range(low + 1, high) if place not in unclear]:
        middle = untried[len(untried) // 2]
        report = check(good, line[middle], followed)
        state = _state(report.comparisons, targets, metrics)
        say(f"{line[middle][:8]} is {state}")
        if state == "unclear":
            unclear.add(middle)
        elif state == "bad":
            high, last_step = middle, report
        else:
            low = middle
    if low:
        last_step = check(line[low], line[high], followed)
    confirmed = _state(last_step.comparisons, targets, metrics, alone=True) == "bad"
    return Bisection(overall, line[low + 1 : high + 1], last_step, confirmed)


def _state(
    found: list[Comparison], targets: list[Comparison], metrics: list[str], alone: bool = False
) -> str:
    """A commit is bad if it has at least half of the regression, or `alone` any of it."""
    states = set()
    for target in targets:
        probe = next(comparison for comparison in found if comparison.case == target.case)
        if not metrics:
            broken = probe.outcome == target.outcome
            states.add("bad" if broken else "unclear" if probe.outcome in _BROKEN else "good")
        for metric in metrics:
            whole, part = (
                next((j for j in c.judgements if j.metric == metric), None) for c in (target, probe)
            )
            if whole is None or not whole.fails:
                continue
            half = 1 if alone else math.sqrt(whole.ratio or 1)
            if part is None:
                states.add("unclear")
            elif part.verdict == "undecided":
                states.add("good" if part.interval and part.interval[1] < half else "unclear")
            else:
                large = part.ratio is None or part.ratio >= half or math.isinf(half)
                states.add("bad" if part.verdict == "slower" and large else "good")
    return next(state for state in ("bad", "good", "unclear") if state in states)
