"""A history's steps as terminal text, Markdown or JSON."""

from collections.abc import Callable
from dataclasses import asdict

from ..regression.history.query import HistoryReport
from ..schema.stored_names import stored_name
from ..store.jsonl import FORMAT
from . import markup
from .check import strict_json


def as_table(report: HistoryReport) -> str:
    chapters = [
        "\n".join([title, *map(markup.plain_finding, found)]) for title, found in report.chapters()
    ]
    return markup.plain("\n\n".join([*chapters, *report.notes, report.summary]))


def as_markdown(report: HistoryReport) -> str:
    blocks = [f"## {markup.escape(report.summary)}", *map(markup.escape, report.notes)]
    for title, found in report.chapters():
        blocks += [f"### {markup.escape(title)}", "\n".join(map(markup.markdown_finding, found))]
    return "\n\n".join(blocks)


def as_json(report: HistoryReport) -> str:
    changes = [
        {stored_name(name): value for name, value in vars(change).items() if name != "series"}
        | {
            "machine": change.first_after.machine,
            "environment": change.first_after.environment,
            "last_before": change.last_before.commit,
            "first_after": change.first_after.commit,
            "causes": [asdict(cause) for cause in change.causes],
        }
        for change in report.history.changes
    ]
    verdict = {"exit_code": report.exit_code, "summary": report.summary, "notes": report.notes}
    return strict_json({"format": FORMAT, **verdict, "changes": changes})


FORMATS: dict[str, Callable[[HistoryReport], str]] = {
    "table": as_table,
    "markdown": as_markdown,
    "json": as_json,
}
