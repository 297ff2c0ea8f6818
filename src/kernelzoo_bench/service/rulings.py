"""From the checks of an inquiry to what is recorded of each suspect."""

import math
from collections.abc import Iterator

from ..check.bisection import Bisection
from ..history.changes import Change
from ..history.findings import Finding
from ..history.judgements import Judgement
from ..history.policy import COMPILED_CODE
from ..history.report import Report
from ..history.watch_log import Ruling, Verdict

_BROKEN = ("wrong", "failing")


def worth_following(report: Report) -> list[Finding]:
    """The journals already show the commit at which compiled code got worse."""
    return [
        finding
        for finding in report.findings
        if finding.outcome in _BROKEN
        or (finding.outcome == "slower" and finding.figures != [COMPILED_CODE])
    ]


def confirmed(finding: Finding, found: Bisection) -> Iterator[Ruling]:
    """The culprit's own step gives the size and the cause, for the cases that were followed."""
    reports = [found.last_step] if found.last_step and found.confirmed else []
    for case in finding.cases:
        if not finding.figures:
            yield Ruling(case, "", "confirmed")
        for figure in (figure for figure in finding.figures if figure != COMPILED_CODE):
            every = (_judgement(report, case, figure) for report in (*reports, found.overall))
            if own := next((j for j in every if j and j.verdict == "slower"), None):
                ratio = own.ratio if own.ratio and math.isfinite(own.ratio) else None
                yield Ruling(case, figure, "confirmed", ratio, own.causes)


def unconfirmed(change: Change, report: Report) -> Ruling:
    verdict: Verdict = "unclear"
    if change.outcome == "failing":
        (own,) = (c for c in report.comparisons if str(c.case) == change.subject)
        verdict = "dismissed" if own.head.status == "ok" and own.outcome not in _BROKEN else verdict
    elif judgement := _judgement(report, change.subject, change.figure):
        half = math.sqrt(change.ratio or 1)
        short_of_half = judgement.interval and judgement.interval[1] < half
        if judgement.verdict in ("unchanged", "faster") or short_of_half:
            verdict = "dismissed"
    return Ruling(change.subject, change.figure, verdict)


def _judgement(report: Report, case: str, figure: str) -> Judgement | None:
    own = (j for c in report.comparisons if str(c.case) == case for j in c.judgements)
    return next((judgement for judgement in own if judgement.figure == figure), None)
