"""The options that choose what a command prints, and which files it writes."""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..report.heartbeat import Heartbeat
from ..report.markup import plain
from ..schema.errors import UserError

_FILE_FORMATS = ("markdown", "json")


def say(*texts: object, sep: str = " ", end: str = "\n") -> None:
    print(*texts, sep=sep, end=end, file=sys.stderr, flush=True)


@contextmanager
def timed_sayer() -> Iterator[Callable[[str], None]]:
    """Its lines start with the time so far, and it is never silent for long."""
    started = time.monotonic()

    def timed(text: str) -> None:
        heartbeat.heard()
        heartbeat.doing(text)
        say(f"[{time.monotonic() - started:3.0f} s] {plain(text)}")

    heartbeat = Heartbeat(timed)
    with heartbeat:
        yield timed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    formats = ("table", *_FILE_FORMATS)
    parser.add_argument("--format", choices=formats, default="table", help="what to print")
    parser.add_argument("--markdown", metavar="FILE", type=Path, help="also write Markdown here")
    parser.add_argument("--json", metavar="FILE", type=Path, help="also write JSON here")


def check_files(arguments: argparse.Namespace) -> None:
    """Call this before the work, whose results a bad path would lose."""
    for kind, path in _files(arguments).items():
        if path.is_dir() or not path.parent.is_dir():
            raise UserError(f"--{kind} {path} is not a file in an existing folder")


def write(arguments: argparse.Namespace, render: Callable[[str], str]) -> None:
    print(render(arguments.format))
    for kind, path in _files(arguments).items():
        try:
            path.write_text(render(kind) + "\n", encoding="utf-8")
        except OSError as error:
            raise UserError(f"could not write --{kind} {path}: {error.strerror}") from None


def _files(arguments: argparse.Namespace) -> dict[str, Path]:
    return {kind: path for kind in _FILE_FORMATS if (path := getattr(arguments, kind))}
