"""`kernelzoo bisect`."""

import argparse

from ..regression.check.bisection import bisect_range
from ..report.bisection import conclude, render
from ..schema.errors import UserError
from . import check, outputs

SUMMARY = "Find the first bad commit of a range by measuring, or say that there is none."


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("good", metavar="GOOD", help="a commit, or a range as GOOD..BAD")
    parser.add_argument("bad", metavar="BAD", nargs="?", help="default: HEAD")
    check.add_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    good, _, bad = arguments.good.partition("..")
    if bad and arguments.bad:
        raise UserError(f"GOOD is the range {arguments.good!r}, so BAD must be left out")
    bad = bad or arguments.bad or "HEAD"
    with check.session(arguments, good, bad) as (checker, cases):
        found = bisect_range(checker, good, bad, cases)
        conclusion = conclude(found, checker.project.repository)
    outputs.write(arguments, lambda kind: render(kind, found, conclusion))
    return 2 if len(found.suspects) > 1 else found.overall.exit_code
