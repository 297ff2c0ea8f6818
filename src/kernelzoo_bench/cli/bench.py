"""`kernelzoo bench`."""

import argparse
import signal
from collections.abc import Callable

from ..history import figures, tables
from ..history.records import Conditions, Measurement
from ..measure.effort import FULL, QUICK, Effort
from ..measure.supervisor import Supervisor, WorkerError
from . import outputs, selection
from .errors import UsageError
from .formats import FORMATS
from .outputs import say

SUMMARY = "Measure the working tree, or the installed package, against eager PyTorch and its peers."


def add_command(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser)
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
            raise UsageError(f"--{name} is {count}; expected {least} or more")
    chosen = selection.select(arguments)
    if arguments.list:
        print(*chosen.cases, sep="\n")
        return 0

    conditions, measurements = _measure(chosen, arguments)
    outputs.write(arguments, lambda kind: FORMATS[kind](conditions, measurements))
    statuses = {measurement.status for measurement in measurements}
    if "wrong" in statuses:
        return 1
    complete = len(measurements) == len(chosen.cases) and "failed" not in statuses
    return 0 if complete and "ok" in statuses else 2


def _measure(
    chosen: selection.Selection, arguments: argparse.Namespace
) -> tuple[Conditions, list[Measurement]]:
    """Return the cases that finished, also when the run is stopped."""
    supervisor = Supervisor(chosen.folder, build=arguments.build)
    try:
        conditions = supervisor.start()
    except WorkerError as error:
        raise UsageError(str(error)) from None
    measurements: list[Measurement] = []
    _on_stop(_interrupt_once)
    try:
        with supervisor:
            say(tables.describe(conditions), *figures.doubts(conditions, []), sep="\n")
            for number, case in enumerate(chosen.cases, 1):
                say(f"[{number}/{len(chosen.cases)}] {case}", end=" ")
                measurement = supervisor.measure(
                    case,
                    timeout_seconds=chosen.timeout_seconds[case.suite],
                    effort=_effort(arguments),
                    any_size=chosen.own_sizes,
                    hub_peers=arguments.hub_peer,
                )
                measurements.append(measurement)
                say(tables.progress(measurement))
                if arguments.verbose:
                    say(supervisor.output, end="")
    except (KeyboardInterrupt, WorkerError) as error:
        say(f"\nStopped early; the finished cases follow. {error}")
    return conditions, measurements


def _effort(arguments: argparse.Namespace) -> Effort:
    usual = QUICK if arguments.quick else FULL
    warm_up = usual.warm_up_rounds if arguments.warmup is None else arguments.warmup
    return Effort(arguments.iterations or usual.rounds, warm_up)


def _on_stop(handler: Callable[..., None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _interrupt_once(*_: object) -> None:
    """`timeout` and impatient users signal twice, and the second would lose the report."""
    _on_stop(lambda *_: None)
    raise KeyboardInterrupt
