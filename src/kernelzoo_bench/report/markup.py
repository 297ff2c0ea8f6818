"""Tables and findings as terminal text or as Markdown."""

import re

from tabulate import tabulate

from ..regression.findings import Finding
from ..schema.metrics import metric_named
from .tables import Table

# A zero-width space after these keeps GitHub from mentioning a user or linking an issue.
_GITHUB_LINK = re.compile(r"[@#](?=\w)")


def plain(text: str) -> str:
    """Keep a commit's subject or an error's message from steering the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", text)


def escape(text: str) -> str:
    """Keep a name or a message from being read as markup. An inner underscore never is."""
    text = _GITHUB_LINK.sub("\\g<0>\u200b", " ".join(plain(text).split()))
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", text)


def plain_table(table: Table) -> str:
    grid = [_grid(table.header, table.rows, "simple")] if table.rows else []
    return "\n".join([table.title, *grid, *table.notes])


def markdown_table(table: Table) -> str:
    blocks = [f"### {escape(table.title)}"]
    if table.rows:
        header, *rows = [list(map(escape, row)) for row in (table.header, *table.rows)]
        blocks.append(_grid(header, rows, "pipe"))
    if table.notes:
        blocks.append(markdown_list(table.notes))
    return "\n\n".join(blocks)


def markdown_list(items: list[str], indent: str = "") -> str:
    return "\n".join(f"{indent}- {escape(item)}" for item in items)


def plain_finding(finding: Finding) -> str:
    lines = [f"{label(finding).upper()}  {finding.title}", *_details(finding)]
    return "\n    ".join(lines)


def markdown_finding(finding: Finding) -> str:
    title = f"- **{label(finding).capitalize()}**: {escape(finding.title)}"
    return f"{title}\n{markdown_list(_details(finding), '  ')}".rstrip()


def label(finding: Finding) -> str:
    timed = any(metric_named(metric).is_time for metric in finding.metrics)
    words = {} if timed else {"slower": "worse", "faster": "better"}
    return words.get(finding.outcome, finding.outcome)


def _details(finding: Finding) -> list[str]:
    example = [f"for example {finding.cases[0]}"] if len(finding.cases) > 1 else []
    return [*finding.causes, *example, *([finding.note] if finding.note else [])]


def _grid(header: list[str], rows: list[list[str]], style: str) -> str:
    return tabulate(rows, header, tablefmt=style, disable_numparse=True, stralign="right")
