"""The command line. Exit codes: 0 fine, 1 a regression or a wrong result, 2 could not judge."""

import argparse
import atexit
import gc
import sys
from collections.abc import Sequence

from ..report.markup import plain
from ..schema.errors import UserError, one_line
from . import (
    backfill,
    bench,
    bisect,
    build,
    check,
    comment,
    export,
    history,
    importing,
    init,
    profile,
    site,
    watch,
)

_COMMANDS = {
    "bench": bench,
    "profile": profile,
    "check": check,
    "bisect": bisect,
    "history": history,
    "site": site,
    "watch": watch,
    "backfill": backfill,
    "import": importing,
    "export": export,
    "comment": comment,
    "init": init,
    "build": build,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("kernelzoo", description="Measure GPU kernels.")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        summary = command.SUMMARY
        command.add_command(commands.add_parser(name, help=summary, description=summary))
    arguments = parser.parse_args(argv)
    atexit.register(_skip_the_last_collection)
    try:
        code: int = arguments.run(arguments)
    except (UserError, OSError) as error:
        print(plain(f"kernelzoo: {one_line(error)}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return code


def _skip_the_last_collection() -> None:
    """Over torch's objects it takes most of a second. Triton would report its own as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()
