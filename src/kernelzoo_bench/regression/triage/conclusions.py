"""From the checks of a triage to what is recorded of each suspect."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ...schema.comparisons import Judgement
from ...schema.metrics import COMPILED_CODE
from ...schema.triage import TriageResult, TriageVerdict
from ..check.bisection import Bisection
from ..check.result import CheckResult
from ..findings import Finding
from ..history.steps import Change
from ..history.trends import Trend
from ..verdict import Evidence, decide

_BROKEN = ("wrong", "failing")


def worth_following(report: CheckResult) -> list[Finding]:
    """The journals already show the commit at which compiled code got worse."""
    return [
        finding
        for finding in report.findings
        if finding.outcome in _BROKEN
        or (finding.outcome == "slower" and finding.metrics != [COMPILED_CODE.name])
    ]


def confirmed(finding: Finding, found: Bisection) -> Iterator[TriageResult]:
    """The culprit's own step gives the size and the cause, for the cases that were followed."""
    reports = [found.last_step] if found.last_step and found.confirmed else []
    for case in finding.cases:
        if not finding.metrics:
            yield TriageResult(case, "", "confirmed")
        for metric in (metric for metric in finding.metrics if metric != COMPILED_CODE.name):
            every = (_judgement(report, case, metric) for report in (*reports, found.overall))
            if own := next((j for j in every if j and j.verdict == "slower"), None):
                ratio = own.ratio if own.ratio and math.isfinite(own.ratio) else None
                yield TriageResult(case, metric, "confirmed", ratio, own.causes)


def unconfirmed(change: Change, report: CheckResult) -> TriageResult:
    verdict: TriageVerdict = "unclear"
    if change.outcome == "failing":
        (own,) = (c for c in report.comparisons if str(c.case) == change.subject)
        verdict = "dismissed" if own.head.status == "ok" and own.outcome not in _BROKEN else verdict
    elif judgement := _judgement(report, change.subject, change.metric):
        half = math.sqrt(change.ratio or 1)
        short_of_half = judgement.interval and judgement.interval[1] < half
        if judgement.verdict in ("unchanged", "faster") or short_of_half:
            verdict = "dismissed"
    return TriageResult(change.subject, change.metric, verdict)


def after_rerun(change: Change, trend: Trend, old: float | None, new: float | None) -> TriageResult:
    """For what a check cannot measure. `old` and `new` are from second runs of both commits."""
    triaged = TriageResult(change.subject, change.metric, "confirmed", causes=[*change.causes])
    if old is None or (new is None and change.outcome != "failing"):
        return replace(triaged, verdict="unclear", causes=[])
    if new is None:
        return triaged
    # Noise would hardly bring back half of the same change.
    suspected = trend.worsening(change.before or 0, change.after or 0)
    evidence = Evidence(trend.worsening(old, new), suspected / 2 if math.isfinite(suspected) else 0)
    if change.outcome == "failing" or decide(evidence, trend.threshold) != "slower":
        return replace(triaged, verdict="dismissed", causes=[])
    own = [
        cause for cause in change.causes if cause.kind not in ("environment", "machine", "noise")
    ]
    return replace(triaged, ratio=new / old if min(old, new) > 0 else None, causes=own)


def _judgement(report: CheckResult, case: str, metric: str) -> Judgement | None:
    own = (j for c in report.comparisons if str(c.case) == case for j in c.judgements)
    return next((judgement for judgement in own if judgement.metric == metric), None)
