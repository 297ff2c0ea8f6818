"""Tables and findings as terminal text or as Markdown."""

import re
import textwrap
from typing import TYPE_CHECKING

from tabulate import tabulate

from ..regression.findings import Finding
from ..schema.metrics import metric_named
from .tables import Table

if TYPE_CHECKING:  # It imports NumPy, which `--help` should not wait for.
    from ..regression.history.alarms import Alarm
from ..regression.history.branches import Branch, Span

WIDTH = 120
# A zero-width space after these keeps GitHub from mentioning a user or linking an issue.
_GITHUB_LINK = re.compile(r"[@#](?=\w)")


def plain(text: str) -> str:
    """Keep a commit's subject or an error's message from steering the terminal."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", text)  # Colours, as in a compiler's error.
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


def span_lines(span: Span, branch: Branch) -> list[str]:
    """Say which commit brought a step, or which can have."""
    named = [f'{c[:8]} "{s}"' if (s := branch.subjects.get(c)) else c[:8] for c in span.named]
    if not span.text:
        return [f"At {named[0]}"]
    return [span.text + (":" if named else "."), *(f"  {commit}" for commit in named)]


def basis(alarm: "Alarm") -> str:
    """Say what a step rests on."""
    good, bad = (alarm.good or "")[:8], alarm.commits[-1][:8]
    if alarm.evidence in ("checked", "crept"):
        crept = " It crept in, and is half done by this commit." * (alarm.evidence == "crept")
        return f"Confirmed by measuring again.{crept}"
    if alarm.effect.outcome == "dismissed":
        return "Measuring both commits again found no such change."
    if alarm.evidence == "merged":
        return f"On a branch that was merged, against {good}."
    if alarm.evidence == "newest" and alarm.stands:
        return f"Only the newest commit shows this. To confirm it: kernelzoo bisect {good} {bad}"
    return f"Measured before at {good}." if good else "It has never run."


def fitted(text: str) -> str:
    """Wrap long lines under their own indent."""
    lines = []
    for line in plain(text).split("\n"):
        if len(line) <= WIDTH:
            lines.append(line)
        else:
            indent = " " * (len(line) - len(line.lstrip()) + 2)
            lines += textwrap.wrap(line, WIDTH, subsequent_indent=indent, break_on_hyphens=False)
    return "\n".join(lines)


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
