"""What a project's config says of its site."""

import re
from collections.abc import Mapping
from functools import cache

from ..history.policy import Policy
from ..history.waivers import Waivers
from ..site.source import Source, commit_url
from .project import Project, ProjectError


def source_of(project: Project, tips: Mapping[str, str] | None = None) -> Source:
    """By default it shows the checked-out branch, and then the configured ones."""
    try:
        policy = Policy.from_settings(project.check_settings)
        waivers = _waivers(project)
    except ValueError as error:
        raise ProjectError(f"{project.config_file}: {error}") from None
    return Source(
        title=project.conf.project,
        results_dir=project.results_dir,
        repository=project.repository,
        tips=_with_head(project) if tips is None else tips,
        package_dirs=tuple(project.package_dirs),
        commit_url=commit_url(project.conf.show_commit_url, project.repository),
        policy=policy,
        waivers=waivers,
    )


def _with_head(project: Project) -> dict[str, str]:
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
    return {name: head} | {other: tip for other, tip in tips.items() if other != name}


def _waivers(project: Project) -> Waivers:
    thresholds, first_commits = (
        dict(getattr(project.conf, f"regressions_{name}"))
        for name in ("thresholds", "first_commits")
    )
    for pattern in (*thresholds, *first_commits):
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    for pattern, threshold in thresholds.items():
        try:
            thresholds[pattern] = float(threshold)
        except (TypeError, ValueError):
            raise ValueError(
                f'Non-float threshold in "regressions_thresholds": {threshold!r}'
            ) from None
    for pattern, revision in first_commits.items():
        first_commits[pattern] = revision and project.repository.find(str(revision))
        if revision and not first_commits[pattern]:
            raise ValueError(
                f'"regressions_first_commits" names {revision!r}, which is not a commit'
            )
    return Waivers(thresholds, first_commits, cache(project.accepted_at))
