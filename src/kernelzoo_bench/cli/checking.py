"""What `kernelzoo check` and `kernelzoo bisect` share: a project, its cases and a checker."""

import argparse
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ..history.policy import Policy
from ..history.records import CaseId
from ..revisions import GitError
from . import outputs, selection
from .errors import UsageError

if TYPE_CHECKING:
    from ..asv.project import Project
    from ..check.checker import Checker


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser, builds=False)
    outputs.add_arguments(parser)
    add_config(parser)
    parser.add_argument("-v", "--verbose", action="store_true", help="show what failures print")


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", type=Path, help="default: ./asv.conf.json")


def load(config: Path | None) -> tuple["Project", Policy]:
    from ..asv.project import ProjectError, load_project

    try:
        project = load_project(config)
    except ProjectError as error:
        raise UsageError(str(error)) from None
    try:
        return project, Policy.from_settings(project.check_settings)
    except ValueError as error:
        raise UsageError(f"{project.config_file}: {error}") from None


@contextmanager
def prepared(
    arguments: argparse.Namespace, *revisions: str | None
) -> Iterator[tuple["Checker", list[CaseId]]]:
    from ..check import remote

    say = outputs.timed_sayer()
    outputs.check_files(arguments)
    project, policy = load(arguments.config)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the copies are removed.
    try:
        for revision in revisions:
            if revision is not None:
                project.repository.commit(revision)
        # The processes' imports run beside this one's.
        remote.preload_roles(project.uses_triton)
        arguments.benchmarks = arguments.benchmarks or project.benchmark_dir
        chosen = selection.select(arguments)
        from ..check.checker import Checker

        say_output = say if arguments.verbose else lambda output: None
        timeouts, any_size = chosen.timeout_seconds, chosen.own_sizes
        checker = Checker(project, policy, chosen.folder, timeouts, any_size, say, say_output)
        with project.exclusive():
            yield checker, chosen.cases
    except GitError as error:
        raise UsageError(str(error)) from None
    except remote.RemoteError as error:
        raise UsageError(f"could not start measuring: {error}\n{error.output}") from None
