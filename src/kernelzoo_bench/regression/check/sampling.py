"""A whole check: examine every case, then time in waves for as long as an answer is open."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ...schema import units
from ...schema.comparisons import Comparison, Examination, Failure
from ...schema.metrics import LATENCIES, metric_named
from ...schema.pairs import Pair
from ...schema.records import CaseId, Conditions, is_cpu
from ...suite.policy import Policy
from .. import causes
from .judge import LOOKS, PAIRS_PER_LOOK, Judge

# A case that is still open is a noisy one, and turns cost less than processes.
_TURNS = (4, 6, 12, 16)


class PairSource(Protocol):
    def examine(
        self, cases: Sequence[CaseId]
    ) -> tuple[Conditions, dict[str, list[Examination]]]: ...

    def time(
        self, cases: Sequence[tuple[CaseId, bool]], pairs: int, turns: int
    ) -> dict[str, list[Pair] | Failure]: ...


@dataclass(frozen=True)
class Checked:
    conditions: Conditions
    comparisons: list[Comparison]
    pairs: dict[str, list[Pair]]
    """Every reading, by case."""


def check(
    source: PairSource, cases: Sequence[CaseId], policy: Policy, say: Callable[[str], None]
) -> Checked:
    conditions, examined = source.examine(cases)
    waiting = [case for case in cases if all(side.status == "ok" for side in examined[str(case)])]
    judge = Judge(policy, len(waiting), is_cpu(conditions.device))
    pairs: dict[str, list[Pair]] = {str(case): [] for case in cases}
    comparisons = {str(case): judge.compare(case, examined[str(case)], []) for case in cases}
    for look, turns in zip(range(LOOKS), _TURNS, strict=True):
        if not waiting:
            break
        what = units.counted(len(waiting), "open case" if look else "case")
        say(f"Timing {what} in {PAIRS_PER_LOOK} {'new ' if look else ''}pairs of processes")
        requests = [(case, _wants_baseline(comparisons[str(case)], policy)) for case in waiting]
        timed = source.time(requests, PAIRS_PER_LOOK, turns)
        for case in waiting:
            if isinstance(new := timed[name := str(case)], list):
                pairs[name] = new = pairs[name] + new
            comparisons[name] = judge.compare(case, examined[name], new)
        waiting = [c for c in waiting if any(j.open for j in comparisons[str(c)].judgements)]
    return Checked(conditions, list(comparisons.values()), pairs)


def _wants_baseline(comparison: Comparison, policy: Policy) -> bool:
    """Eager PyTorch is timed too where the latency seems to have moved and the code has not."""
    for judgement in comparison.judgements:
        if metric_named(judgement.metric) in LATENCIES and judgement.ratio:
            moved = abs(judgement.ratio - 1) >= policy.thresholds[judgement.metric]
            changed = causes.kernel_changes(comparison.base.trace, comparison.head.trace)
            return moved and not changed
    return False
