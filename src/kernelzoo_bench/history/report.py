"""A finished check, and what is said of it in any format."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from . import causes, figures, findings, units
from .findings import Finding
from .judgements import Comparison, Judgement, Version
from .pairs import Pair
from .policy import COMPILED_CODE, LATENCIES, Policy
from .records import Conditions
from .tables import Table

_MOST_NAMES = 3


@dataclass(frozen=True)
class Report:
    base: Version
    head: Version
    conditions: Conditions
    policy: Policy
    comparisons: list[Comparison]
    pairs: dict[str, list[Pair]]
    remarks: list[str]

    @cached_property
    def findings(self) -> list[Finding]:
        return findings.of_check(self.comparisons)

    @property
    def exit_code(self) -> int:
        if any(comparison.fails for comparison in self.comparisons):
            return 1
        return 0 if any(c.outcome != "not compared" for c in self.comparisons) else 2

    @property
    def summary(self) -> str:
        counts = Counter(comparison.outcome for comparison in self.comparisons)
        tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
        return f"{('Passed', 'Failed', 'Nothing could be compared')[self.exit_code]}: {tally}."

    @property
    def notes(self) -> list[str]:
        return [
            *figures.doubts(self.conditions, []),
            *self._sensitivity(),
            *self._quiet_code_changes(),
            *self._gaps(),
            *self.remarks,
        ]

    @property
    def tables(self) -> list[Table]:
        """One for each suite, with a row for each case that was compared."""
        suites = defaultdict(list)
        for comparison in self.comparisons:
            if comparison.outcome != "not compared":
                suites[comparison.case.suite].append(comparison)
        return [_table(suite, members) for suite, members in suites.items()]

    def _sensitivity(self) -> list[str]:
        by_figure = defaultdict(list)
        for judgement in (j for c in self.comparisons for j in c.judgements if j.pairs):
            by_figure[judgement.figure].append(judgement.detectable or 0)
        return [
            f"Could have seen a rise in {figure.replace('_', ' ')} of "
            f"{units.percent(1 + median(rises))[1:]} in the median case, and of "
            f"{units.percent(1 + max(rises))[1:]} in the noisiest."
            for figure, rises in by_figure.items()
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
            for what, trace in (("traced", head.trace), ("compiled", head.compiled)):
                unsaid = trace and trace.reason not in comparison.reason
                if trace and trace.status != "ok" and unsaid:
                    gaps[f"Not {what}: {trace.reason}"].append(name)
        return [f"{text} [{_listed(names)}]" for text, names in gaps.items()]


def _listed(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= _MOST_NAMES else f"{len(names)} cases"


def _table(suite: str, comparisons: list[Comparison]) -> Table:
    rows = [_cells(comparison) for comparison in comparisons]
    header = list(
        dict.fromkeys(title for row in sorted(rows, key=len, reverse=True) for title in row)
    )
    return Table(
        suite,
        [*comparisons[0].case.params, *header],
        [
            [*map(str, comparison.case.params.values()), *(row.get(title, "") for title in header)]
            for comparison, row in zip(comparisons, rows, strict=True)
        ],
        [],
    )


def _cells(comparison: Comparison) -> dict[str, str]:
    cells: dict[str, str] = {"verdict": comparison.outcome}
    for j in comparison.judgements:
        title = j.figure.replace("_", " ")
        if j.figure in LATENCIES:
            cells["base"] = units.seconds(j.base or 0)
            cells[title] = _change(j)
            cells["sees"] = units.percent(1 + (j.detectable or 0))[1:]
        elif j.figure == COMPILED_CODE:
            plain = "changed" if j.causes else "same"
            cells[title] = {"slower": "worse", "faster": "better"}.get(j.verdict, plain)
        else:
            cells[title] = _change(j)
    return cells


def _change(judgement: Judgement) -> str:
    mark = {"slower": " !", "faster": " *", "undecided": " ?", "unchanged": ""}[judgement.verdict]
    if judgement.ratio == 1 and not judgement.pairs:
        return "same"
    text = units.percent(judgement.ratio or 0)
    if judgement.pairs and judgement.interval:
        text += " [{}, {}]".format(*map(units.percent, judgement.interval))
    return text + mark
