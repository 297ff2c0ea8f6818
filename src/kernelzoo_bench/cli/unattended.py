"""What `kernelzoo watch` and `kernelzoo backfill` share."""

import argparse
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING

from ..report.markup import plain
from ..schema.errors import UserError
from ..service.idle import IdlePolicy
from ..suite.selection import matcher
from . import options, outputs
from .options import at_least

if TYPE_CHECKING:
    from ..asv.project import AsvProject


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_patterns(parser, "only these benchmarks, as for `asv run`")
    parser.add_argument(
        "--patience",
        metavar="SECONDS",
        type=at_least(0),
        default=600,
        help="wait this long for a busy GPU (default: %(default)s)",
    )
    parser.add_argument(
        "--share-gpu", action="store_true", help="measure even while others use the GPU"
    )
    options.add_config(parser)


def idle_policy(arguments: argparse.Namespace) -> IdlePolicy:
    return IdlePolicy(arguments.patience, arguments.share_gpu)


def say(text: str) -> None:
    outputs.say(f"{datetime.now():%Y-%m-%d %H:%M:%S} {plain(text)}")


@contextmanager
def project_for(arguments: argparse.Namespace, command: str) -> Iterator["AsvProject"]:
    """Only one of each command runs in a project."""
    from filelock import FileLock, Timeout

    matcher(arguments.bench)
    project = options.load_project(arguments.config)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        project.check_plugin()
        if command == "watch":  # A back-fill may start from a login node. Its jobs check.
            project.check_device()
        project.env_dir.mkdir(parents=True, exist_ok=True)
        with FileLock(project.env_dir / f"{command}.lock", blocking=False):
            yield project
    except Timeout:
        raise UserError(f"another `kernelzoo {command}` is running in this project") from None
