"""A check's report as terminal text, Markdown for a pull request, or JSON."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from ..history import markup
from ..history.markup import escape
from ..history.report import Report
from ..history.tables import describe

FORMAT = 1
# GitHub refuses a comment of more than 65,536 characters.
_MOST_MARKDOWN = 60_000
_LEGEND = (
    "Changes are head over base, with intervals. `!` is worse, `*` better and `?` undecided. "
    "`sees` is the smallest rise that the samples would have shown."
)


def as_table(report: Report) -> str:
    tables = [*map(markup.plain_table, report.tables)]
    blocks = [
        f"{_title(report)}\n{describe(report.conditions)}",
        *tables,
        _LEGEND.replace("`", "") if tables else "",
        "\n".join(report.notes),
        *map(markup.plain_finding, report.findings),
        report.summary,
    ]
    return markup.plain("\n\n".join(filter(None, blocks)))


def as_markdown(report: Report) -> str:
    text = f"## {escape(report.summary)}\n\n{escape(_title(report))}. "
    text += escape(describe(report.conditions))
    text = _add(text, [*map(markup.markdown_finding, report.findings)], "findings")
    text = _add(text, [*map(escape, report.notes)], "notes")
    if not report.tables:
        return text
    text += f"\n\n<details>\n<summary>All cases</summary>\n\n{_LEGEND}"
    return _add(text, [*map(markup.markdown_table, report.tables)], "tables") + "\n\n</details>"


def as_json(report: Report) -> str:
    return strict_json(document(report))


def document(report: Report) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "exit_code": report.exit_code,
        "summary": report.summary,
        "base": asdict(report.base),
        "head": asdict(report.head),
        "conditions": asdict(report.conditions),
        "policy": asdict(report.policy),
        "findings": [asdict(finding) for finding in report.findings],
        "notes": report.notes,
        "cases": [
            {
                "name": str(comparison.case),
                "fails": comparison.fails,
                **asdict(comparison),
                "pairs": [asdict(pair) for pair in report.pairs[str(comparison.case)]],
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


FORMATS: dict[str, Callable[[Report], str]] = {
    "table": as_table,
    "markdown": as_markdown,
    "json": as_json,
}


def _title(report: Report) -> str:
    subject = f' "{report.head.subject}"' if report.head.subject else ""
    return f"{report.head}{subject} against {report.base}"


def _add(text: str, blocks: list[str], what: str) -> str:
    for shown, block in enumerate(blocks):
        if len(text) + len(block) > _MOST_MARKDOWN:
            return f"{text}\n\nThe JSON report has {len(blocks) - shown} more {what}."
        text += f"\n\n{block}"
    return text
