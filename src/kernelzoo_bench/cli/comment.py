"""`kernelzoo comment`."""

import argparse
import os
from pathlib import Path

from .options import at_least

SUMMARY = "Put a check's Markdown into one comment on a pull request, from GitHub Actions."


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("number", metavar="NUMBER", type=at_least(1), help="the pull request's")
    parser.add_argument("file", metavar="FILE", type=Path, help="from `kernelzoo check --markdown`")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from ..service.comments import GitHub

    text = arguments.file.read_text(encoding="utf-8", errors="replace")
    done = GitHub.from_environment(os.environ).keep_comment(arguments.number, text)
    print(f"{done} the comment on pull request {arguments.number}.")
    return 0
