"""`kernelzoo check`."""

import argparse

from . import checking, outputs

SUMMARY = "Measure two commits side by side, and fail if the second is slower, larger or wrong."


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", metavar="BASE", nargs="?", default="HEAD", help="default: HEAD")
    parser.add_argument(
        "head", metavar="HEAD", nargs="?", help="default: the working tree, uncommitted changes too"
    )
    checking.add_arguments(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    with checking.prepared(arguments, arguments.base, arguments.head) as (checker, cases):
        report = checker(arguments.base, arguments.head, cases)
    from .check_formats import FORMATS

    outputs.write(arguments, lambda kind: FORMATS[kind](report))
    return report.exit_code
