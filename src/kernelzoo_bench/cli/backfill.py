"""`kernelzoo backfill`."""

import argparse
import re

from ..report.markup import plain
from . import unattended
from .options import at_least
from .unattended import say

SUMMARY = "Measure a range of commits on many GPUs, through Slurm or on this machine."


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("range", metavar="RANGE", help="A..B, or one commit with all of its past")
    parser.add_argument(
        "--changed", action="store_true", help="only commits that change the package"
    )
    parser.add_argument("--steps", metavar="N", type=at_least(1), help="only N, evenly spread")
    parser.add_argument("--list", action="store_true", help="name the commits and measure nothing")
    parser.add_argument(
        "--executor", choices=("slurm", "local"), help="default: slurm where sbatch is on the PATH"
    )
    parser.add_argument(
        "--slurm",
        metavar="OPTION=VALUE",
        type=_sbatch_option,
        action="append",
        default=[],
        help="for sbatch, as in --slurm partition=h100",
    )
    parser.add_argument(
        "-j",
        "--jobs",
        metavar="N",
        type=at_least(1),
        help="at once (default: every GPU; Slurm: 32)",
    )
    parser.add_argument(
        "--retries", metavar="N", type=at_least(0), default=2, help="of a failed job (default: 2)"
    )
    parser.add_argument(
        "--timeout", metavar="MINUTES", type=at_least(2), default=60, help="of a job (default: 60)"
    )
    unattended.add_arguments(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from ..service.backfill import BackfillOptions, backfill, commits_in

    options = BackfillOptions(
        arguments.bench,
        unattended.idle_policy(arguments),
        arguments.executor,
        arguments.slurm,
        arguments.jobs,
        arguments.retries,
        arguments.timeout,
    )
    with unattended.project_for(arguments, "backfill") as project:
        commits = commits_in(project, arguments.range, arguments.changed, arguments.steps)
        if arguments.list:
            for commit in commits:
                print(commit[:8], plain(project.repository.subject(commit)))
            return 0
        with project.exclusive():
            broken, lost = backfill(project, commits, options, say)
    print(f"Measured {len(commits) - len(lost)} of {len(commits)}. `asv publish` shows them.")
    for text, own in (("With cases that fail or are wrong", broken), ("Not measured", lost)):
        if own:
            print(f"{text}: {' '.join(commit[:8] for commit in own)}")
    return 2 if lost else 1 if broken else 0


def _sbatch_option(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"(?:--)?(\w[\w-]*)=([^\n\r]*)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form OPTION=VALUE")
    return match[1].replace("_", "-"), match[2]
