"""`kernelzoo bench`."""

import argparse
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ..history import figures, tables
from ..history.records import Conditions, Measurement
from ..measure.effort import FULL, QUICK, Effort
from ..measure.supervisor import Supervisor, WorkerError
from . import selection
from .errors import UsageError
from .formats import FORMATS

SUMMARY = "Measure the installed package against eager PyTorch and its peers."

_say = partial(print, file=sys.stderr, flush=True)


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
    parser.add_argument("--format", choices=FORMATS, default="table", help="what to print")
    parser.add_argument("--markdown", metavar="FILE", type=Path, help="also write Markdown here")
    parser.add_argument("--json", metavar="FILE", type=Path, help="also write JSON here")
    parser.add_argument("-v", "--verbose", action="store_true", help="show what the cases print")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    files = {kind: path for kind in ("markdown", "json") if (path := getattr(arguments, kind))}
    for kind, path in files.items():
        if path.is_dir() or not path.parent.is_dir():
            raise UsageError(f"--{kind} {path} is not a file in an existing folder")
    for name, least in (("warmup", 0), ("iterations", 1)):
        if (count := getattr(arguments, name)) is not None and count < least:
            raise UsageError(f"--{name} is {count}; expected {least} or more")
    chosen = selection.select(arguments)
    if arguments.list:
        print(*chosen.cases, sep="\n")
        return 0

    conditions, measurements = _measure(chosen, arguments)
    print(FORMATS[arguments.format](conditions, measurements))
    for kind, path in files.items():
        try:
            path.write_text(FORMATS[kind](conditions, measurements) + "\n", encoding="utf-8")
        except OSError as error:
            raise UsageError(f"could not write --{kind} {path}: {error.strerror}") from None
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
            _say(tables.describe(conditions), *figures.doubts(conditions, []), sep="\n")
            for number, case in enumerate(chosen.cases, 1):
                _say(f"[{number}/{len(chosen.cases)}] {case}", end=" ")
                measurement = supervisor.measure(
                    case,
                    timeout_seconds=chosen.timeout_seconds[case.suite],
                    effort=_effort(arguments),
                    any_size=chosen.own_sizes,
                    hub_peers=arguments.hub_peer,
                )
                measurements.append(measurement)
                _say(tables.progress(measurement))
                if arguments.verbose:
                    _say(supervisor.output, end="")
    except (KeyboardInterrupt, WorkerError) as error:
        _say(f"\nStopped early; the finished cases follow. {error}")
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
