"""Which commits the followed branches have brought, and in which order to measure them."""

import time
from collections.abc import Callable, Mapping
from itertools import takewhile

from ..asv.project import AsvProject
from ..schema.units import counted
from ..store.git import GitError, Repository
from ..store.results import damaged_commits
from ..store.watch_log import WatchLog

EAGER_ATTEMPTS = 3
# The fault may be the set-up's, so no commit is ever given up.
_RETRY_SECONDS = 3600
_FETCH_SECONDS = 600


def fetch(project: AsvProject) -> None:
    """It moves no local branch, and leaves the working tree alone."""
    repository = project.repository
    if not repository.path.exists():
        clone = ("clone", "--mirror", "--", project.conf.repo, str(repository.path))
        Repository(project.config_file.parent).git(*clone, timeout_seconds=_FETCH_SECONDS)
    elif "origin" in repository.git("remote").split():
        bare = repository.git("rev-parse", "--is-bare-repository") == "true"
        refs = () if bare else ("+refs/heads/*:refs/remotes/origin/*",)
        repository.git("fetch", "--prune", "origin", *refs, timeout_seconds=_FETCH_SECONDS)


def tips(project: AsvProject) -> dict[str, str]:
    """The remote's branch counts, and a local one only where the remote has none."""
    find, names = project.repository.find, project.branch_names
    found = {
        name: tip for name in names if (tip := find(f"refs/remotes/origin/{name}") or find(name))
    }
    if not found:
        raise GitError(f'none of the config\'s "branches" exists: {", ".join(names)}')
    return found


def queue_new(
    repository: Repository,
    now: Mapping[str, str],
    log: WatchLog,
    most: int,
    say: Callable[[str], None],
) -> None:
    """The queue is stored first, since a measured tip would hide the commits before it."""
    watched = log.read()
    if all(watched.tips.get(name) == tip for name, tip in now.items()):
        return
    # An old tip marks what is not new, even after a force-push has cut it loose.
    seen = [f"^{tip}" for tip in watched.tips.values() if repository.find(tip)]
    stored = {path.name[:8] for path in log.path.parent.glob("*-*.json")} | {
        commit[:8] for commit in watched.queued
    }
    queued = []
    for name, tip in now.items():
        old = watched.tips.get(name)
        if old and not (repository.find(old) and repository.contains(tip, old)):
            say(f"{name} was force-pushed, from {old[:8]} to {tip[:8]}")
        line = repository.git("rev-list", "--first-parent", tip, *seen, "--").split()
        new = line if seen else list(takewhile(lambda commit: commit[:8] not in stored, line))
        if not seen and new == line:  # Nothing of this branch is known, and its past is not news.
            new = []
        if len(new) > most:
            left = counted(len(new) - most, "older commit")
            say(f"Leaving {left} of {name} to `kernelzoo backfill {new[-1][:8]}^..{tip[:8]}`")
        queued += [tip, *new[:most]]
    log.add_queued(dict(now), [c for c in dict.fromkeys(queued) if c not in watched.queued])


def pending(repository: Repository, now: Mapping[str, str], log: WatchLog) -> list[str]:
    """Return the tips and then the rest, newest first, without what no branch has any more."""
    watched, folder = log.read(), log.path.parent
    # A result that has since been damaged, or a tip's that is gone, is not measured.
    lost = damaged_commits(folder)
    lost |= {tip[:8] for tip in now.values() if not any(folder.glob(f"{tip[:8]}-*.json"))}
    again = {commit for short in lost if (commit := repository.find(short))}
    waiting = {
        commit
        for commit in (watched.queued - watched.measured) | again
        if len(watched.failures.get(commit, ())) < EAGER_ATTEMPTS
        or time.time() > watched.failed_at[commit] + _RETRY_SECONDS
    }
    every = (
        repository.git("rev-list", "--date-order", *now.values(), "--").split() if waiting else []
    )
    return [commit for commit in dict.fromkeys([*now.values(), *every]) if commit in waiting]
