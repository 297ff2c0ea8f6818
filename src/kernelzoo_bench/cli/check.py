"""`kernelzoo check`."""

import argparse
from collections.abc import Iterator, Sequence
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
    for side in ("base", "head"):
        parser.add_argument(
            f"--{side}-with",
            metavar="REQ",
            action="append",
            default=[],
            help=f"run {side} with this pip requirement, as in triton==3.6.0",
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
    arguments: argparse.Namespace,
    *revisions: str | None,
    requirements: tuple[Sequence[str], Sequence[str]] = ((), ()),
) -> Iterator[tuple[Checker, list[CaseId]]]:
    outputs.check_files(arguments)
    project = options.load_project(arguments.config)
    request = options.case_request(arguments, project)
    with (
        outputs.timed_sayer() as say,
        checking(project, request, revisions, say, arguments.verbose, requirements) as started,
    ):
        yield started


def run(arguments: argparse.Namespace) -> int:
    requirements = arguments.base_with, arguments.head_with
    base, head = arguments.base, arguments.head
    if any(requirements):  # One commit in two environments, unless two are named.
        head = head or base
    with session(arguments, base, head, requirements=requirements) as (checker, cases):
        result = checker(base, head, cases)
    outputs.write(arguments, lambda kind: FORMATS[kind](result))
    return result.exit_code
