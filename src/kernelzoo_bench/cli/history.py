"""`kernelzoo history`."""

import argparse
from pathlib import Path

from ..suite.selection import matcher
from . import options, outputs

SUMMARY = "Say which regressions stand in stored results, and which commits brought them."


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results", metavar="RESULTS", type=Path, nargs="?", help="default: this project's folder"
    )
    options.add_patterns(parser)
    parser.add_argument("-m", "--machine", metavar="NAME", help="only this machine's results")
    parser.add_argument("--branch", metavar="REV", help="follow this commit's past (default: HEAD)")
    parser.add_argument("--since", metavar="REV", help="report only steps after this commit")
    parser.add_argument("--all", action="store_true", help="add speedups and other derived series")
    parser.add_argument("--full", action="store_true", help="list every step, not only what stands")
    outputs.add_arguments(parser)
    options.add_config(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    # These import NumPy, which `--help` should not wait for.
    from ..asv.sources import find_source
    from ..regression.history.query import query_history
    from ..report.history import render

    outputs.check_files(arguments)
    wanted = matcher(arguments.bench)
    report = query_history(
        find_source(arguments.results, arguments.config)[0],
        wanted=wanted,
        machine=arguments.machine,
        branch=arguments.branch,
        since=arguments.since,
        derived=arguments.all,
    )
    outputs.write(arguments, lambda kind: render(report, kind, arguments.full))
    return report.exit_code
