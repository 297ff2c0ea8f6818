"""`kernelzoo history`."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..history.policy import Policy
from ..history.results import Result, Results, ResultsError, read_results, results_in
from ..revisions import GitError, Repository
from . import checking, outputs, selection
from .errors import UsageError

SUMMARY = "Find the steps in stored results, and say which are the environment's."


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results", metavar="RESULTS", type=Path, nargs="?", help="default: this project's folder"
    )
    selection.add_patterns(parser)
    parser.add_argument("-m", "--machine", metavar="NAME", help="only this machine's results")
    parser.add_argument("--branch", metavar="REV", help="follow this commit's past (default: HEAD)")
    parser.add_argument("--since", metavar="REV", help="report only steps after this commit")
    parser.add_argument("--all", action="store_true", help="add speedups and other derived series")
    outputs.add_arguments(parser)
    checking.add_config(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from ..history.changes import find_changes  # Imports SciPy, which `--help` should not wait for.
    from .history_formats import FORMATS, Story

    outputs.check_files(arguments)
    wanted = selection.matcher(arguments.bench)
    folder, policy, repository = _source(arguments)
    subjects, notes = _ancestors(repository, arguments.branch), []

    def order(by_date: list[Result]) -> list[Result]:
        own = _on_machine(by_date, arguments.machine)
        place = {commit: number for number, commit in enumerate(subjects)}
        if not (known := [result for result in own if result.commit in place]):
            return own  # Another project's, or a clone too shallow to tell.
        if left_out := len(own) - len(known):
            branch = arguments.branch or "HEAD"
            notes.append(f"Left out: {left_out} result(s) of commits that {branch} does not have.")
        return sorted(known, key=lambda result: place[result.commit])

    try:
        results = read_results(folder, order)
        history = find_changes(results, policy, wanted, arguments.all)
    except ResultsError as error:
        raise UsageError(str(error)) from None
    if arguments.since:
        is_later = _after(arguments.since, results, repository, subjects)
        history = replace(history, changes=[c for c in history.changes if is_later(c.first_after)])
    story = Story(history, subjects, [*notes, *(f"Skipped {text}" for text in results.skipped)])
    outputs.write(arguments, lambda kind: FORMATS[kind](story))
    return story.exit_code


def _source(arguments: argparse.Namespace) -> tuple[Path, Policy, Repository]:
    """A folder that is named needs no project, unless a config is named too."""
    folder = arguments.results and results_in(arguments.results)
    if folder and not arguments.config:
        return folder, Policy(), Repository(folder)
    project, policy = checking.load(arguments.config)
    return folder or project.results_dir, policy, project.repository


def _ancestors(repository: Repository, branch: str | None) -> dict[str, str]:
    try:
        return repository.ancestors(repository.commit(branch or "HEAD"))
    except GitError as error:
        if branch:
            raise UsageError(f"--branch: {error}") from None
        return {}


def _on_machine(results: list[Result], machine: str | None) -> list[Result]:
    known = sorted({result.machine for result in results})
    if machine and machine not in known:
        raise UsageError(f"-m is {machine!r}; expected one of {', '.join(known)}")
    return [result for result in results if machine in (None, result.machine)]


def _after(
    since: str, results: Results, repository: Repository, subjects: dict[str, str]
) -> Callable[[Result], bool]:
    if any(result.commit in subjects for result in results.results):
        try:
            earlier = repository.ancestors(repository.commit(since))
        except GitError as error:
            raise UsageError(f"--since: {error}") from None
        return lambda result: result.commit not in earlier
    dates = {r.commit: r.date_ms for r in results.results if r.commit.startswith(since)}
    if len(dates) != 1:
        raise UsageError(f"--since is {since!r}; expected the hash of one measured commit")
    return lambda result: result.date_ms > max(dates.values())
