"""A check's report as terminal text, Markdown for a pull request, or JSON."""

import json
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from ..regression.check.result import CheckResult
from ..schema import units
from ..schema.comparisons import Comparison, Judgement
from ..schema.metrics import COMPILED_CODE, LATENCIES, metric_named
from ..schema.stored_names import to_stored
from . import markup
from .markup import escape
from .tables import Table, describe

FORMAT = 1
# GitHub refuses a comment of more than 65,536 characters.
_MOST_MARKDOWN = 60_000
_LEGEND = (
    "Changes are head over base, with intervals. `!` is worse, `*` better and `?` undecided. "
    "`sees` is the smallest rise that the samples would have shown."
)


def as_table(report: CheckResult) -> str:
    tables = [*map(markup.plain_table, case_tables(report))]
    blocks = [
        f"{_title(report)}\n{describe(report.conditions)}",
        *tables,
        _LEGEND.replace("`", "") if tables else "",
        "\n".join(report.notes),
        *map(markup.plain_finding, report.findings),
        report.summary,
    ]
    return markup.plain("\n\n".join(filter(None, blocks)))


def as_markdown(report: CheckResult) -> str:
    text = f"## {escape(report.summary)}\n\n{escape(_title(report))}. "
    text += escape(describe(report.conditions))
    text = _add(text, [*map(markup.markdown_finding, report.findings)], "findings")
    text = _add(text, [*map(escape, report.notes)], "notes")
    if not case_tables(report):
        return text
    text += f"\n\n<details>\n<summary>All cases</summary>\n\n{_LEGEND}"
    return (
        _add(text, [*map(markup.markdown_table, case_tables(report))], "tables") + "\n\n</details>"
    )


def as_json(report: CheckResult) -> str:
    return strict_json(document(report))


def document(report: CheckResult) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "exit_code": report.exit_code,
        "summary": report.summary,
        "base": to_stored(report.base),
        "head": to_stored(report.head),
        "conditions": to_stored(report.conditions),
        "policy": to_stored(report.policy),
        "findings": [to_stored(finding) for finding in report.findings],
        "notes": report.notes,
        "cases": [
            {
                "name": str(comparison.case),
                "fails": comparison.fails,
                **to_stored(comparison),
                "pairs": [to_stored(pair) for pair in report.pairs[str(comparison.case)]],
            }
            for comparison in report.comparisons
        ],
    }


def strict_json(value: object) -> str:
    """JSON has no infinity, so a rise from zero has the ratio null."""

    def finite(value: object) -> object:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(value), indent=1)


FORMATS: dict[str, Callable[[CheckResult], str]] = {
    "table": as_table,
    "markdown": as_markdown,
    "json": as_json,
}


def _title(report: CheckResult) -> str:
    subject = f' "{report.head.subject}"' if report.head.subject else ""
    return f"{report.head}{subject} against {report.base}"


def _add(text: str, blocks: list[str], what: str) -> str:
    for shown, block in enumerate(blocks):
        if len(text) + len(block) > _MOST_MARKDOWN:
            return f"{text}\n\nThe JSON report has {len(blocks) - shown} more {what}."
        text += f"\n\n{block}"
    return text


def case_tables(report: CheckResult) -> list[Table]:
    """One for each suite, with a row for each case that was compared."""
    suites = defaultdict(list)
    for comparison in report.comparisons:
        if comparison.outcome != "not compared":
            suites[comparison.case.suite].append(comparison)
    return [_table(suite, members) for suite, members in suites.items()]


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
        title = j.metric.replace("_", " ")
        if metric_named(j.metric) in LATENCIES:
            cells["base"] = units.seconds(j.base or 0)
            cells[title] = _change(j)
            cells["sees"] = units.percent(1 + (j.detectable or 0))[1:]
        elif j.metric == COMPILED_CODE.name:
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
