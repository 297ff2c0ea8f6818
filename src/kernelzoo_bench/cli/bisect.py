"""`kernelzoo bisect`."""

import argparse
from typing import TYPE_CHECKING

from ..history import markup
from ..revisions import Repository
from . import checking, outputs
from .errors import UsageError

if TYPE_CHECKING:
    from ..check.bisection import Bisection

SUMMARY = "Find the first bad commit of a range by measuring, or say that there is none."


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("good", metavar="GOOD", help="a commit, or a range as GOOD..BAD")
    parser.add_argument("bad", metavar="BAD", nargs="?", help="default: HEAD")
    checking.add_arguments(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    good, _, bad = arguments.good.partition("..")
    if bad and arguments.bad:
        raise UsageError(f"GOOD is the range {arguments.good!r}, so BAD must be left out")
    bad = bad or arguments.bad or "HEAD"
    with checking.prepared(arguments, good, bad) as (checker, cases):
        from ..check.bisection import bisect

        repository = checker.project.repository
        good, bad = map(repository.commit, (good, bad))
        if good == bad or good not in repository.ancestors(bad):
            raise UsageError(f"GOOD, {good[:8]}, is not among the commits before BAD, {bad[:8]}")
        # A commit that leaves the package alone cannot change a figure.
        commits = repository.line(f"{good}..{bad}", checker.project.package_dirs)
        found = bisect(checker, good, commits or [bad], cases, checker.say)
        conclusion = _conclusion(found, repository)
    outputs.write(arguments, lambda kind: _render(kind, found, conclusion))
    return 2 if len(found.suspects) > 1 else found.overall.exit_code


def _conclusion(found: "Bisection", repository: Repository) -> str:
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


def _render(kind: str, found: "Bisection", conclusion: str) -> str:
    from . import check_formats as formats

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
