"""`kernelzoo profile`."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ..report.profile import as_text
from ..schema.profiles import Recording
from ..schema.records import EAGER, OURS
from ..suite.selection import select_one_suite
from . import options

SUMMARY = "Trace a case with torch's profiler, and list its top kernels."

_OPTIONS = {
    "shapes": "record the operators' input shapes",
    "stacks": "record Python stacks",
    "memory": "record allocations",
}


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "case",
        metavar="CASE",
        help="a class such as GEGLUMLP, at its headline sizes, or a line of `bench --list`",
    )
    options.add_case_arguments(parser)
    parser.add_argument(
        "-i",
        "--impl",
        metavar="NAME",
        action="append",
        help=f"{OURS} (the default), {EAGER} or a peer; may be repeated",
    )
    parser.add_argument("--compile", action="store_true", help="run it under torch.compile")
    parser.add_argument(
        "--trace-dir", metavar="DIR", type=Path, default=Path("traces"), help="default: traces"
    )
    for name, least, default, what in [
        ("wait", 0, 1, "calls before the profiler starts"),
        ("warmup", 1, 2, "calls that it traces and discards"),
        ("active", 1, 5, "calls that it records"),
        ("top", 1, 20, "rows in a table"),
    ]:
        text = f"{what} (default: {default})"
        parser.add_argument(
            f"--{name}", metavar="N", type=_count(least), default=default, help=text
        )
    for name, text in _OPTIONS.items():
        parser.add_argument(f"--{name}", action="store_true", help=text)
    parser.add_argument("--tensorboard", action="store_true", help="also write a TensorBoard run")
    parser.add_argument("-v", "--verbose", action="store_true", help="show a failure's traceback")
    parser.set_defaults(run=run)


def _count(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"got {text}; expected {least} or more")
        return int(text)

    return count


def run(arguments: argparse.Namespace) -> int:
    folder, suite, case_ids = select_one_suite(options.case_request(arguments), arguments.case)
    # Imports torch, which `--help` should not wait for.
    from ..suite.profiling import ProfileRequest, profile_cases

    flags = {option: getattr(arguments, option) for option in _OPTIONS}
    request = ProfileRequest(
        folder=folder,
        implementations=arguments.impl,
        hub_peers=arguments.hub_peer,
        build=arguments.build,
        compile=arguments.compile,
        recording=Recording(arguments.wait, arguments.warmup, arguments.active, **flags),
        trace_dir=arguments.trace_dir,
        tensorboard=arguments.tensorboard,
        verbose=arguments.verbose,
        render=partial(as_text, top=arguments.top),
    )
    profile_cases(suite, case_ids, request)
    return 0
