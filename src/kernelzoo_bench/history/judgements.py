"""From what a check measured of one case to its verdicts.

A time's interval is Student's, over pairs of processes. The policy's false-alarm rate is divided
evenly among every timed figure of the check and every look at it, so that all intervals hold at
once, whenever the sampling stops. With T for a figure's threshold, it is

- slower, or faster, if it moved by at least T and its interval leaves out no change,
- unchanged if it moved by less than T and its interval lies within 1.5 T,
- and otherwise undecided.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from . import causes
from .causes import Cause
from .pairs import Estimate, Pair, typical
from .policy import COMPILED_CODE, Policy, latency_figure
from .records import CaseId, Status
from .traces import Trace

BASE, HEAD = 0, 1
Verdict = Literal["slower", "faster", "unchanged", "undecided"]
Outcome = Verdict | Literal["wrong", "failing", "fixed", "not compared"]

_PRECEDENCE = ("slower", "faster", "undecided", "unchanged")

PAIRS_PER_LOOK = 6
LOOKS = 4
# Processes can fall into a fast and a slow kind. If every head drew the slow one and every base the
# fast one, six pairs would agree closely, and Student's interval would be fooled. Twelve will not.
_PAIRS_TO_CONFIRM = 12
_UNCHANGED_WITHIN = 1.5
_SEEN_19_IN_20 = 1.645
# Later looks take more turns, which can narrow the spread between pairs by about this much.
_HOPED_FOR_SPREAD = 0.5
FP32_ROUNDING = 2**-23


@dataclass(frozen=True)
class Version:
    name: str
    commit: str | None = None
    subject: str = ""

    def __str__(self) -> str:
        short = (self.commit or "")[:8]
        named = short and not self.name.startswith(short[:4])
        return f"{self.name} ({short})" if named else short or self.name


@dataclass(frozen=True)
class Examination:
    """All that is exact about one side of a case."""

    status: Status
    reason: str = ""
    error: float = 0
    peak_bytes: int = 0
    trace: Trace | None = None
    compiled: Trace | None = None
    """Its kernels as a GPU would get them, where there is none."""


@dataclass(frozen=True)
class Failure:
    """A side that broke while it was being timed."""

    side: int
    reason: str


@dataclass(frozen=True)
class Judgement:
    figure: str
    verdict: Verdict
    """For memory, error and compiled code, "slower" stands for worse."""
    base: float | None = None
    head: float | None = None
    ratio: float | None = None
    interval: tuple[float, float] | None = None
    detectable: float | None = None
    """The smallest rise, as a fraction, that these samples would have reported 19 times in 20."""
    pairs: int = 0
    open: bool = False
    """Whether more samples could settle it."""
    causes: list[Cause] = field(default_factory=list)
    accepted: str | None = None
    """The config's reason for accepting it."""

    @property
    def fails(self) -> bool:
        return self.verdict == "slower" and self.accepted is None


@dataclass(frozen=True)
class Comparison:
    case: CaseId
    outcome: Outcome
    reason: str
    judgements: list[Judgement]
    base: Examination
    head: Examination

    @property
    def fails(self) -> bool:
        return self.outcome in ("wrong", "failing") or any(j.fails for j in self.judgements)


@dataclass(frozen=True)
class Judge:
    policy: Policy
    timed_cases: int
    on_cpu: bool

    @property
    def tail(self) -> float:
        """The chance that one interval errs on one side. A case has at most two timed figures."""
        return self.policy.false_alarm_rate / (2 * max(1, self.timed_cases) * LOOKS)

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
        if head.status == "ok" and base.status in ("wrong", "failed") and outcome != "slower":
            outcome = "fixed"
        return Comparison(case, outcome, _why_untimed(base, head), judgements, base, head)

    def _times(self, pairs: list[Pair], base: Examination, head: Examination) -> list[Judgement]:
        host = Estimate.of(pairs, "host_seconds")
        figure = latency_figure(self.on_cpu, wall_clock=host is None)
        baseline = Estimate.of(pairs, "baseline_seconds")
        judgements = []
        for name, column in ((figure, "latency_seconds"), ("host_cost", "host_seconds")):
            if estimate := Estimate.of(pairs, column):
                before = typical((pair.base for pair in pairs), column)
                judgement = self._timed(name, estimate, before)
                moved = None
                if baseline and name == figure:
                    shared = baseline.mean / estimate.mean if estimate.mean else 0
                    moved = shared >= 0.5 and abs(baseline.mean) > baseline.margin(0.025)
                judgements.append(_explained(judgement, base, head, moved))
        return judgements

    def _timed(self, figure: str, estimate: Estimate, before: float) -> Judgement:
        threshold, margin = self.policy.thresholds[figure], estimate.margin(self.tail)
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
            figure,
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
        change, margin = abs(estimate.mean), estimate.margin(self.tail)
        if change < math.log1p(threshold):
            narrow = change + margin < math.log1p(_UNCHANGED_WITHIN * threshold)
            return "unchanged" if narrow else "undecided"
        if change > margin and estimate.pairs >= _PAIRS_TO_CONFIRM:
            return "slower" if estimate.mean > 0 else "faster"
        return "undecided"

    def _exact(self, base: Examination, head: Examination) -> list[Judgement]:
        figures = {
            "peak_memory": (base.peak_bytes, head.peak_bytes, 0.0),
            # Below one rounding of fp32, a ratio of errors is luck.
            "error": (base.error, head.error, FP32_ROUNDING),
        }
        judgements = []
        for figure, (before, after, floor) in figures.items():
            old, new = max(before, floor), max(after, floor)
            ratio = new / old if old else math.inf if new else 1.0
            limit = 1 + (threshold := self.policy.thresholds[figure])
            verdict: Verdict = (
                "slower" if ratio >= limit else "faster" if ratio <= 1 / limit else "unchanged"
            )
            judgement = Judgement(figure, verdict, before, after, ratio, (ratio, ratio), threshold)
            judgements.append(_explained(judgement, base, head))
        return judgements

    def _with_acceptance(self, case: CaseId, judgement: Judgement) -> Judgement:
        for entry in self.policy.accept:
            if judgement.fails and entry.covers(str(case), judgement.figure, judgement.ratio):
                return replace(judgement, accepted=entry.reason)
        return judgement


def _broken(base: Examination, head: Examination) -> tuple[Outcome, str] | None:
    if head.status == "wrong":
        return "wrong", head.reason + (" (base is wrong too)" if base.status == "wrong" else "")
    if head.status == "failed" and base.status != "failed":
        return "failing", head.reason
    if head.status == "skipped" and base.status == "ok":
        return "failing", f"no longer runs: {head.reason}"
    old, new = base.compiled, head.compiled
    if new and new.status == "failed" and not (old and old.status == "failed"):
        return "failing", f"no longer compiles for a GPU: {new.reason}"
    return None


def _why_untimed(base: Examination, head: Examination) -> str:
    if head.status == "failed":
        return f"fails on both sides: {head.reason}"
    if head.status != "ok":
        return head.reason
    return "" if base.status == "ok" else f"base {base.status}: {base.reason}"


def _compiled_code(base: Trace | None, head: Trace | None) -> list[Judgement]:
    if not (base and head and base.status == head.status == "ok" and base.kernels + head.kernels):
        return []
    if harms := causes.harms(base, head):
        return [Judgement(COMPILED_CODE, "slower", causes=harms)]
    verdict: Verdict = "faster" if causes.harms(head, base) else "unchanged"
    return [Judgement(COMPILED_CODE, verdict, causes=causes.kernel_changes(base, head))]


def _explained(
    judgement: Judgement, base: Examination, head: Examination, baseline_moved: bool | None = None
) -> Judgement:
    if judgement.verdict not in ("slower", "faster"):
        return judgement
    found = causes.explain(
        judgement.figure,
        base.trace,
        head.trace,
        before=judgement.base or 0,
        after=judgement.head or 0,
        baseline_moved=baseline_moved,
    )
    return replace(judgement, causes=found)
