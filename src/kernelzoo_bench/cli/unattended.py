"""What `kernelzoo watch` and `kernelzoo backfill` share."""

import argparse
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING

from ..history.lines import JournalError
from ..history.markup import plain
from ..revisions import GitError
from ..service.idle import Manners
from . import checking, outputs, selection
from .errors import UsageError

if TYPE_CHECKING:
    from ..asv.project import Project


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-b",
        "--bench",
        metavar="REGEX",
        action="append",
        default=[],
        help="only these benchmarks, as for `asv run`",
    )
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
    checking.add_config(parser)


def at_least(least: int, most: int | None = None) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= (most or int(text))):
            limit = f"from {least} to {most}" if most else f"of {least} or more"
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {limit}")
        return int(text)

    return whole_number


def manners(arguments: argparse.Namespace) -> Manners:
    return Manners(arguments.patience, arguments.share_gpu)


def say(text: str) -> None:
    outputs.say(f"{datetime.now():%Y-%m-%d %H:%M:%S} {plain(text)}")


@contextmanager
def project_for(arguments: argparse.Namespace, command: str) -> Iterator["Project"]:
    """Only one of each command runs in a project."""
    from filelock import FileLock, Timeout

    from ..asv.project import ProjectError
    from ..site.folder import SiteError

    selection.matcher(arguments.bench)
    project, _ = checking.load(arguments.config)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        project.check_plugin()
        project.env_dir.mkdir(parents=True, exist_ok=True)
        with FileLock(project.env_dir / f"{command}.lock", blocking=False):
            yield project
    except Timeout:
        raise UsageError(f"another `kernelzoo {command}` is running in this project") from None
    except (ProjectError, GitError, SiteError, JournalError, OSError) as error:
        raise UsageError(plain(str(error))) from None
