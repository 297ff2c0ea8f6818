"""From the checks of a triage to what is recorded of each suspect."""

import math
from collections.abc import Iterator

from ...schema.comparisons import Judgement
from ...schema.metrics import COMPILED_CODE
from ...schema.triage import TriageResult, TriageVerdict
from ..check.bisection import Bisection
from ..check.result import CheckResult
from ..findings import Finding
from ..rules.history_steps import Change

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


def _judgement(report: CheckResult, case: str, metric: str) -> Judgement | None:
    own = (j for c in report.comparisons if str(c.case) == case for j in c.judgements)
    return next((judgement for judgement in own if judgement.metric == metric), None)
