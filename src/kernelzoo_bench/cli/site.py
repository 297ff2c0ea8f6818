"""`kernelzoo site`."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..history.markup import plain
from ..history.results import results_in
from ..revisions import Repository
from . import checking, outputs
from .errors import UsageError

if TYPE_CHECKING:
    from ..site.source import Source

SUMMARY = "Build the history site from any asv results folder."


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results", metavar="RESULTS", type=Path, nargs="?", help="default: this project's folder"
    )
    parser.add_argument(
        "-o",
        "--out",
        metavar="DIR",
        type=Path,
        help="default: this project's, or with RESULTS ./html",
    )
    parser.add_argument("--title", help="default: the project's name")
    parser.add_argument("--repo", metavar="DIR", type=Path, help="a clone, for order and subjects")
    parser.add_argument("--commit-url", metavar="URL", help="link commits to URL and their hash")
    checking.add_config(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from ..asv.publish import publish
    from ..site.folder import SiteError
    from ..site.source import commit_url

    source, site = _source(arguments)
    if arguments.repo:
        repository = Repository(arguments.repo.resolve())
        if not (tips := _checked_out(repository)):
            raise UsageError(f"--repo {arguments.repo} is not a git repository with a commit")
        url = source.commit_url or commit_url(None, repository)
        source = replace(source, repository=repository, tips=tips, commit_url=url)
    if arguments.commit_url:
        if not commit_url(arguments.commit_url, None):
            raise UsageError(f"--commit-url is {arguments.commit_url!r}; expected https://...")
        source = replace(source, commit_url=arguments.commit_url)
    site = arguments.out or site
    try:
        published = publish(replace(source, title=arguments.title or source.title), site)
    except SiteError as error:
        raise UsageError(plain(str(error))) from None
    for note in published.notes:
        outputs.say(plain(note))
    print(site / "index.html")
    return 0


def _source(arguments: argparse.Namespace) -> tuple["Source", Path]:
    """A folder that is named needs no project, but gets the one that it lies in."""
    from ..asv.project import ProjectError
    from ..asv.sources import source_of
    from ..site.source import Source, commit_url

    folder, config = arguments.results and results_in(arguments.results).resolve(), arguments.config
    if folder:
        _check_folder(folder)
    beside = folder and folder.with_name("asv.conf.json")
    if config or not folder or beside.is_file():
        project, _ = checking.load(config or beside)
        if config or folder in (None, project.results_dir.resolve()):
            try:
                source = replace(source_of(project), results_dir=folder or project.results_dir)
            except ProjectError as error:
                raise UsageError(str(error)) from None
            return source, Path("html") if folder else project.html_dir
    repository = Repository(folder)
    title = folder.parent.name if folder.name == "results" else folder.name
    source = Source(title or "asv", folder, repository, _checked_out(repository))
    return replace(source, commit_url=commit_url(None, repository)), Path("html")


def _check_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder; expected the results folder of an asv project")
    marks = ("benchmarks.json", "*/machine.json", "*/*-*.json")
    if any(folder.iterdir()) and not any(any(folder.glob(mark)) for mark in marks):
        hint = "expected the results of an asv project"
        if (folder.parent / marks[0]).exists():
            hint = f"did you mean {folder.parent}?"
        raise UsageError(f"{folder} has no MACHINE/COMMIT-ENV.json; {hint}")


def _checked_out(repository: Repository) -> dict[str, str]:
    head = repository.find("HEAD")
    return {repository.git("rev-parse", "--abbrev-ref", "HEAD"): head} if head else {}
