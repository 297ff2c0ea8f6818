"""`kernelzoo check`."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from ..regression.check.checker import Checker
from ..regression.check.session import checking
from ..report.check import FORMATS
from ..schema.records import CaseId
from . import options, outputs

SUMMARY = "Measure two commits side by side, and fail if the second is slower, larger or wrong."


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", metavar="BASE", nargs="?", default="HEAD", help="default: HEAD")
    parser.add_argument(
        "head", metavar="HEAD", nargs="?", help="default: the working tree, uncommitted changes too"
    )
    add_options(parser)
    parser.set_defaults(run=run)


def add_options(parser: argparse.ArgumentParser) -> None:
    """`kernelzoo bisect` takes these too."""
    options.add_selection(parser, builds=False)
    outputs.add_arguments(parser)
    options.add_config(parser)
    parser.add_argument("-v", "--verbose", action="store_true", help="show what failures print")


@contextmanager
def session(
    arguments: argparse.Namespace, *revisions: str | None
) -> Iterator[tuple[Checker, list[CaseId]]]:
    outputs.check_files(arguments)
    project = options.load_project(arguments.config)
    request = options.case_request(arguments, project)
    with (
        outputs.timed_sayer() as say,
        checking(project, request, revisions, say, arguments.verbose) as started,
    ):
        yield started


def run(arguments: argparse.Namespace) -> int:
    with session(arguments, arguments.base, arguments.head) as (checker, cases):
        result = checker(arguments.base, arguments.head, cases)
    outputs.write(arguments, lambda kind: FORMATS[kind](result))
    return result.exit_code
