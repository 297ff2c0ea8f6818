"""What a project's config says of its site."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..regression.history.source import Source
from ..schema.errors import UserError
from ..site.links import commit_url, site_url
from ..store.git import Repository
from ..store.results import results_in
from .project import AsvProject, load_project


def source_of(project: AsvProject, tips: Mapping[str, str] | None = None) -> Source:
    """By default it shows the configured branches, and then the checked-out one."""
    tips = _with_head(project) if tips is None else tips
    aside = [name for name in tips if name not in project.branch_names]
    return Source(
        title=project.conf.project,
        results_dir=project.results_dir,
        repository=project.repository,
        tips=tips,
        unconfigured=aside[0] if aside and len(tips) > 1 else None,
        site_url=site_url(project.settings.get("site_url", ""), '"site_url"'),
        source_paths=tuple(project.source_paths),
        commit_url=commit_url(project.conf.show_commit_url, project.repository),
        policy=project.policy,
        waivers=project.waivers,
    )


def _with_head(project: AsvProject) -> dict[str, str]:
    repository, tips = project.repository, {}
    for name in project.branch_names:
        local, remote = map(repository.find, (name, f"refs/remotes/origin/{name}"))
        # `kernelzoo watch` fetches, and leaves the local branch behind.
        if remote and (not local or repository.contains(remote, local)):
            tips[name] = remote
        elif local:
            tips[name] = local
    head = repository.find("HEAD")
    if not head or any(repository.contains(tip, head) for tip in tips.values()):
        return tips
    name = repository.git("rev-parse", "--abbrev-ref", "HEAD")
    return tips | {name: head}


def find_source(results: Path | None, config: Path | None) -> tuple[Source, Path]:
    """Return what `kernelzoo site` shows, and its default folder.

    A results folder that is named needs no project, but gets the one that it lies in.
    """
    folder = results and results_in(results).resolve()
    if folder:
        _check_folder(folder)
    beside = folder and folder.with_name("asv.conf.json")
    if config or not (folder and beside) or beside.is_file():
        project = load_project(config or beside)
        if config or not folder or folder == project.results_dir.resolve():
            source = replace(source_of(project), results_dir=folder or project.results_dir)
            return source, Path("html") if folder else project.html_dir
    repository = Repository(folder)
    title = folder.parent.name if folder.name == "results" else folder.name
    source = Source(title or "asv", folder, repository, _checked_out(repository))
    return replace(source, commit_url=commit_url(None, repository)), Path("html")


def with_repository(source: Source, clone: Path) -> Source:
    """Take the commits' order, subjects and links from another clone."""
    repository = Repository(clone.resolve())
    if not (tips := _checked_out(repository)):
        raise UserError(f"--repo {clone} is not a git repository with a commit")
    url = source.commit_url or commit_url(None, repository)
    return replace(source, repository=repository, tips=tips, unconfigured=None, commit_url=url)


def _check_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder; expected the results folder of an asv project")
    marks = ("benchmarks.json", "*/*.json")
    if any(folder.iterdir()) and not any(any(folder.glob(mark)) for mark in marks):
        hint = "expected the results of an asv project"
        if (folder.parent / marks[0]).exists():
            hint = f"did you mean {folder.parent}?"
        raise UserError(f"{folder} has no MACHINE/COMMIT-ENV.json; {hint}")


def _checked_out(repository: Repository) -> dict[str, str]:
    head = repository.find("HEAD")
    return {repository.git("rev-parse", "--abbrev-ref", "HEAD"): head} if head else {}
