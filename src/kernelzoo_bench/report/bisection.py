"""The end of a bisection as terminal text, Markdown or JSON."""

from ..regression.check.bisection import Bisection
from ..store.git import Repository
from . import check as formats
from . import markup


def conclude(found: Bisection, repository: Repository) -> str:
    named = [f'{commit[:8]} "{repository.subject(commit)}"' for commit in found.suspects]
    if not named:
        compared = found.overall.exit_code == 0
        return "No commit of this range is bad." if compared else "Nothing could be compared."
    if len(named) > 1:
        return f"The first bad commit could not be told apart among {', '.join(named)}."
    text = f"The first bad commit is {named[0]}."
    if not found.confirmed:
        text = f"No one commit is to blame: it crept in, and is half done by {named[0]}."
    if sum(f.outcome in ("wrong", "failing", "slower") for f in found.overall.findings) > 1:
        text += " The range has other findings too; select their cases with -b to follow them."
    return text


def render(kind: str, found: Bisection, conclusion: str) -> str:
    report = found.last_step if found.last_step and found.confirmed else found.overall
    if kind == "table":
        return f"{formats.as_table(report)}\n\n{markup.plain(conclusion)}"
    if kind == "markdown":
        return f"# {markup.escape(conclusion)}\n\n{formats.as_markdown(report)}"
    return formats.strict_json(
        {
            "format": formats.FORMAT,
            "conclusion": conclusion,
            "suspects": found.suspects,
            "confirmed": found.confirmed,
            "overall": formats.document(found.overall),
            "last_step": found.last_step and formats.document(found.last_step),
        }
    )
