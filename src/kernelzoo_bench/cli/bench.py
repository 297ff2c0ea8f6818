"""`kernelzoo bench`."""

import argparse

from ..report.bench import FORMATS, TerminalProgress
from ..schema.effort import FULL, QUICK, Effort
from ..schema.errors import UserError
from ..suite.bench import measure_cases
from ..suite.selection import select
from . import options, outputs
from .outputs import say

SUMMARY = "Measure the working tree, or the installed package, against eager PyTorch and its peers."


def add_command(parser: argparse.ArgumentParser) -> None:
    options.add_selection(parser)
    parser.add_argument("--list", action="store_true", help="name the cases and measure nothing")
    parser.add_argument("--quick", action="store_true", help="take few samples, with no warm-up")
    parser.add_argument(
        "--warmup", metavar="N", type=int, help="rounds to warm up for (default: until steady)"
    )
    parser.add_argument(
        "--iterations", metavar="N", type=int, help=f"rounds to time (default: {FULL.rounds})"
    )
    outputs.add_arguments(parser)
    parser.add_argument("-v", "--verbose", action="store_true", help="show what the cases print")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    outputs.check_files(arguments)
    for name, least in (("warmup", 0), ("iterations", 1)):
        if (count := getattr(arguments, name)) is not None and count < least:
            raise UserError(f"--{name} is {count}; expected {least} or more")
    chosen = select(options.case_request(arguments))
    if arguments.list:
        print(*chosen.cases, sep="\n")
        return 0

    progress = TerminalProgress(say, arguments.verbose)
    done = measure_cases(chosen, _effort(arguments), arguments.build, arguments.hub_peer, progress)
    outputs.write(arguments, lambda kind: FORMATS[kind](done.conditions, done.measurements))
    return done.exit_code


def _effort(arguments: argparse.Namespace) -> Effort:
    usual = QUICK if arguments.quick else FULL
    warm_up = usual.warm_up_rounds if arguments.warmup is None else arguments.warmup
    return Effort(arguments.iterations or usual.rounds, warm_up)
