"""A finished check: its exit code, findings and notes."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from ...schema import units
from ...schema.comparisons import Comparison, Version
from ...schema.pairs import Pair
from ...schema.records import Conditions
from ...schema.timing_warnings import run_warnings
from ...suite.policy import Policy
from .. import causes, findings
from ..findings import Finding

_MOST_NAMES = 3


@dataclass(frozen=True)
class CheckResult:
    base: Version
    head: Version
    conditions: Conditions
    policy: Policy
    comparisons: list[Comparison]
    pairs: dict[str, list[Pair]]
    remarks: list[str]
    with_itself: bool = False
    """Whether head is base, as when the change was committed before a check of the working tree."""

    @cached_property
    def findings(self) -> list[Finding]:
        return findings.of_check(self.comparisons)

    @property
    def exit_code(self) -> int:
        if any(comparison.fails for comparison in self.comparisons):
            return 1
        # A base that is wrong has run, and head's result was held against it.
        compared = any(
            c.judgements or (c.outcome, c.base.status) == ("fixed", "wrong")
            for c in self.comparisons
        )
        return 0 if compared and not self.with_itself else 2

    @property
    def summary(self) -> str:
        counts = Counter(comparison.outcome for comparison in self.comparisons)
        tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
        if self.exit_code == 2 and self.with_itself:
            return f"Nothing to compare, since head is base: {tally}. Name an earlier base."
        return f"{('Passed', 'Failed', 'Nothing could be compared')[self.exit_code]}: {tally}."

    @property
    def notes(self) -> list[str]:
        return [
            *run_warnings(self.conditions, []),
            *self._sensitivity(),
            *self._quiet_code_changes(),
            *self._gaps(),
            *self.remarks,
        ]

    def _sensitivity(self) -> list[str]:
        by_metric = defaultdict(list)
        for judgement in (j for c in self.comparisons for j in c.judgements if j.pairs):
            by_metric[judgement.metric].append(judgement.detectable or 0)
        return [
            f"Could have seen a rise in {metric.replace('_', ' ')} of "
            f"{units.percent(1 + median(rises))[1:]} in the median case, and of "
            f"{units.percent(1 + max(rises))[1:]} in the noisiest."
            for metric, rises in by_metric.items()
        ]

    def _quiet_code_changes(self) -> list[str]:
        changed = defaultdict(list)
        for comparison in self.comparisons:
            base, head = (
                side.compiled or side.trace for side in (comparison.base, comparison.head)
            )
            if comparison.outcome in ("unchanged", "undecided"):
                for cause in causes.kernel_changes(base, head):
                    changed[cause.subject].append(cause)
        return [
            f"Changed in {units.counted(len(own), 'case')} with no verdict against it: "
            f"{min(own, key=lambda cause: causes.KINDS.index(cause.kind)).text}"
            for own in changed.values()
        ]

    def _gaps(self) -> list[str]:
        gaps = defaultdict(list)
        for comparison in self.comparisons:
            name, head = str(comparison.case), comparison.head
            if comparison.reason and comparison.outcome not in ("wrong", "failing", "fixed"):
                gaps[f"Not timed: {comparison.reason}"].append(name)
            if head.caveat:
                gaps[f"Caveat: {head.caveat}"].append(name)
            for what, trace in (("traced", head.trace), ("compiled", head.compiled)):
                unsaid = trace and trace.reason not in comparison.reason
                if trace and trace.status != "ok" and unsaid:
                    gaps[f"Not {what}: {trace.reason}"].append(name)
        return [f"{text} [{_listed(names)}]" for text, names in gaps.items()]


def _listed(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= _MOST_NAMES else f"{len(names)} cases"
