"""From what a check measured of one case to that case's verdicts.

A time's margin is Student's confidence interval, over pairs of processes. The policy's false-alarm
rate is divided evenly among every timed metric of the check and every look at it, so that all
intervals hold at once, whenever the sampling stops.

The control is no evidence here. Both sides take turns on one card, so the machine cannot slow only
one of them. It is timed only to help find the cause.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...schema.comparisons import Comparison, Examination, Failure, Judgement, Outcome, Verdict
from ...schema.metrics import COMPILED_CODE, EXACT_METRICS, HOST_COST, OTHER_TIMES, latency_metric
from ...schema.pairs import Pair
from ...schema.records import UNCHECKED, CaseId
from ...schema.traces import Trace
from ...stats.paired import Estimate, typical
from ...suite.policy import Policy
from .. import causes
from ..verdict import Evidence, by_status, decide, log_change

_PRECEDENCE = ("slower", "faster", "undecided", "unchanged")

PAIRS_PER_LOOK = 6
LOOKS = 4
# Processes can fall into a fast and a slow kind. If every head drew the slow one and every base the
# fast one, six pairs would agree closely, and Student's interval would be fooled. Twelve will not.
_PAIRS_TO_CONFIRM = 12
_SEEN_19_IN_20 = 1.645
# Later looks take more turns, which can narrow the spread between pairs by about this much.
_HOPED_FOR_SPREAD = 0.5


@dataclass(frozen=True)
class Judge:
    policy: Policy
    timed_cases: int
    on_cpu: bool

    @property
    def tail(self) -> float:
        """The chance that one confidence interval misses the truth on one side."""
        intervals = (1 + len(OTHER_TIMES)) * max(1, self.timed_cases) * LOOKS
        return self.policy.false_alarm_rate / intervals

    def compare(
        self, case: CaseId, sides: Sequence[Examination], timed: list[Pair] | Failure
    ) -> Comparison:
        sides = list(sides)
        if isinstance(timed, Failure):
            sides[timed.side] = replace(sides[timed.side], status="failed", reason=timed.reason)
        base, head = sides
        if broken := _broken(base, head):
            return Comparison(case, *broken, [], base, head)
        judgements = []
        if base.status == head.status == "ok":
            assert isinstance(timed, list)
            judgements = [*self._times(timed, base, head), *self._exact(base, head)]
        judgements += _compiled_code(base.compiled, head.compiled)
        judgements = [self._with_acceptance(case, judgement) for judgement in judgements]
        verdicts: set[Outcome] = {judgement.verdict for judgement in judgements}
        outcome: Outcome = min(verdicts, key=_PRECEDENCE.index, default="not compared")
        if by_status(base.status, head.status) == "fixed" and outcome != "slower":
            outcome = "fixed"
        return Comparison(case, outcome, _why_untimed(base, head), judgements, base, head)

    def _times(self, pairs: list[Pair], base: Examination, head: Examination) -> list[Judgement]:
        wall_clock = Estimate.of(pairs, str(HOST_COST.key)) is None
        latency = latency_metric(self.on_cpu, wall_clock)
        baseline = Estimate.of(pairs, "baseline_seconds")
        judgements = []
        for metric in (latency, *OTHER_TIMES):
            if estimate := Estimate.of(pairs, str(metric.key)):
                before = typical((pair.base for pair in pairs), str(metric.key))
                judgement = self._timed(metric.name, estimate, before)
                moved = None
                if baseline and metric is latency:
                    shared = baseline.mean / estimate.mean if estimate.mean else 0
                    moved = shared >= 0.5 and abs(baseline.mean) > baseline.margin(0.025)
                judgements.append(_explained(judgement, base, head, moved))
        return judgements

    def _timed(self, metric: str, estimate: Estimate, before: float) -> Judgement:
        threshold, margin = self.policy.thresholds[metric], estimate.margin(self.tail)
        verdict = self._verdict(estimate, threshold)
        at_best = Estimate(
            estimate.mean, estimate.deviation * _HOPED_FOR_SPREAD, LOOKS * PAIRS_PER_LOOK
        )
        # Near the threshold the mean itself may yet cross it, so a narrow interval is hope enough.
        hopeful = (
            estimate.pairs < _PAIRS_TO_CONFIRM
            or self._verdict(at_best, threshold) != "undecided"
            or at_best.margin(self.tail) < threshold
        )
        needed = max(math.log1p(threshold), margin) + _SEEN_19_IN_20 * estimate.error
        return Judgement(
            metric,
            verdict,
            before,
            before * math.exp(estimate.mean),
            math.exp(estimate.mean),
            (math.exp(estimate.mean - margin), math.exp(estimate.mean + margin)),
            math.expm1(needed),
            estimate.pairs,
            open=verdict == "undecided" and hopeful and estimate.pairs < at_best.pairs,
        )

    def _verdict(self, estimate: Estimate, threshold: float) -> Verdict:
        doubt = estimate.margin(self.tail)
        margin = doubt if estimate.pairs >= _PAIRS_TO_CONFIRM else math.inf
        return _verdict(Evidence(estimate.mean, margin, doubt), threshold)

    def _exact(self, base: Examination, head: Examination) -> list[Judgement]:
        judgements = []
        for metric in EXACT_METRICS:
            if metric.kind == "accuracy" and head.caveat == UNCHECKED:
                continue
            before, after = (getattr(side, str(metric.key)) for side in (base, head))
            floor = metric.exact_from or 0.0
            old, new = max(before, floor), max(after, floor)
            ratio = new / old if old else math.inf if new else 1.0
            threshold = self.policy.thresholds[metric.name]
            verdict = _verdict(Evidence(log_change(old, new)), threshold)
            judgement = Judgement(
                metric.name, verdict, before, after, ratio, (ratio, ratio), threshold
            )
            judgements.append(_explained(judgement, base, head))
        return judgements

    def _with_acceptance(self, case: CaseId, judgement: Judgement) -> Judgement:
        for entry in self.policy.accept:
            if judgement.fails and entry.covers(str(case), judgement.metric, judgement.ratio):
                return replace(judgement, accepted=entry.reason)
        return judgement


def _verdict(evidence: Evidence, threshold: float) -> Verdict:
    answer = decide(evidence, threshold)
    assert answer != "environment"  # That takes a control.
    return answer


def _broken(base: Examination, head: Examination) -> tuple[Outcome, str] | None:
    outcome = by_status(base.status, head.status)
    if outcome in ("wrong", "failing"):
        lost = "no longer runs: " if head.status == "skipped" else ""
        both = {"wrong": " (base is wrong too)", "failed": " (base fails too)"}
        return outcome, lost + head.reason + (
            both[head.status] if base.status == head.status else ""
        )
    old, new = base.compiled, head.compiled
    if new and new.status == "failed" and not (old and old.status == "failed"):
        return "failing", f"no longer compiles for a GPU: {new.reason}"
    return None


def _why_untimed(base: Examination, head: Examination) -> str:
    if head.status != "ok":
        return head.reason
    return "" if base.status == "ok" else f"base {base.status}: {base.reason}"


def _compiled_code(base: Trace | None, head: Trace | None) -> list[Judgement]:
    if not (base and head and base.status == head.status == "ok" and base.kernels + head.kernels):
        return []
    if harms := causes.harms(base, head):
        return [Judgement(COMPILED_CODE.name, "slower", causes=harms)]
    verdict: Verdict = "faster" if causes.harms(head, base) else "unchanged"
    return [Judgement(COMPILED_CODE.name, verdict, causes=causes.kernel_changes(base, head))]


def _explained(
    judgement: Judgement, base: Examination, head: Examination, control_moved: bool | None = None
) -> Judgement:
    if judgement.verdict not in ("slower", "faster"):
        return judgement
    found = causes.explain(
        judgement.metric,
        base.trace,
        head.trace,
        before=judgement.base or 0,
        after=judgement.head or 0,
        control_moved=control_moved,
    )
    return replace(judgement, causes=found)
