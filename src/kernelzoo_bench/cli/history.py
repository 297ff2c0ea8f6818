"""`kernelzoo history`."""

import argparse
from pathlib import Path

from ..store.git import Repository
from ..store.results import results_in
from ..suite.policy import Policy
from ..suite.selection import matcher
from . import options, outputs

SUMMARY = "Find the steps in stored results, and say which are the environment's."


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results", metavar="RESULTS", type=Path, nargs="?", help="default: this project's folder"
    )
    options.add_patterns(parser)
    parser.add_argument("-m", "--machine", metavar="NAME", help="only this machine's results")
    parser.add_argument("--branch", metavar="REV", help="follow this commit's past (default: HEAD)")
    parser.add_argument("--since", metavar="REV", help="report only steps after this commit")
    parser.add_argument("--all", action="store_true", help="add speedups and other derived series")
    outputs.add_arguments(parser)
    options.add_config(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    # These import NumPy, which `--help` should not wait for.
    from ..regression.history.query import query_history
    from ..report.history import FORMATS

    outputs.check_files(arguments)
    wanted = matcher(arguments.bench)
    report = query_history(
        *_source(arguments),
        wanted=wanted,
        machine=arguments.machine,
        branch=arguments.branch,
        since=arguments.since,
        derived=arguments.all,
    )
    outputs.write(arguments, lambda kind: FORMATS[kind](report))
    return report.exit_code


def _source(arguments: argparse.Namespace) -> tuple[Path, Policy, Repository]:
    """A folder that is named needs no project, unless a config is named too."""
    folder = arguments.results and results_in(arguments.results)
    if folder and not arguments.config:
        return folder, Policy(), Repository(folder)
    project = options.load_project(arguments.config)
    return folder or project.results_dir, project.policy, project.repository
