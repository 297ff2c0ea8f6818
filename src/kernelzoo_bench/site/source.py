"""What a site is built from, with or without a project and a repository."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from ..history import tracks
from ..history.policy import Policy
from ..history.results import NoResults, Results, read_results
from ..history.tracks import Branch, Track
from ..history.units import counted
from ..history.waivers import Waivers
from ..revisions import GitError, Repository

_COMMIT_PATHS = {"github.com": "commit", "gitlab.com": "-/commit", "codeberg.org": "commit"}


@dataclass(frozen=True)
class Source:
    title: str
    results_dir: Path
    repository: Repository | None = None
    tips: Mapping[str, str] = field(default_factory=dict)
    """The commit of each branch to show. The first is the one whose health heads the site."""
    package_dirs: tuple[str, ...] = ()
    commit_url: str = ""
    """What a commit's hash is appended to."""
    policy: Policy = field(default_factory=Policy)
    waivers: Waivers = field(default_factory=Waivers)
    wanted: Callable[[str], bool] = lambda commit: True


@dataclass(frozen=True)
class Loaded:
    source: Source
    results: Results
    tracks: list[Track]

    @property
    def notes(self) -> list[str]:
        """Journals are read when they are needed, so ask for these last."""
        shown = {result for track in self.tracks for result in track.results.results}
        left_out = sum(result not in shown for result in self.results.results)
        folder = f"{self.source.results_dir}/"
        notes = [f"Skipped {text.replace(folder, '')}" for text in sorted(self.results.skipped)]
        if left_out:
            notes.append(f"Left out: {counted(left_out, 'result')} of commits on no branch shown.")
        return notes


def load(source: Source) -> Loaded:
    try:
        results = read_results(
            source.results_dir, lambda every: [r for r in every if source.wanted(r.commit)]
        )
    except NoResults:
        results = Results()
    branches = [
        Branch(name, source.repository.ancestors(tip))
        for name, tip in source.tips.items()
        if source.repository
    ]
    watched = tracks.read_watched(source.results_dir, results.skipped)
    if not any(result.commit in branch.place for result in results.results for branch in branches):
        branches = [tracks.by_date(results)]  # Another project's, or a clone too shallow to tell.
    return Loaded(source, results, list(tracks.split(results, branches, source.policy, watched)))


def commit_url(configured: str | None, repository: Repository | None) -> str:
    """Return a web address or nothing, since any other scheme could run as script in a link."""
    if configured and re.match(r"(?i)https?://[^\s\"'<>]+$", configured):
        return configured
    try:
        remote = repository.git("remote", "get-url", "origin") if repository else ""
        parts = urlsplit(remote if "://" in remote else f"ssh://{remote.replace(':', '/', 1)}")
    except (GitError, ValueError):
        return ""
    path = parts.path.strip("/").removesuffix(".git")
    if parts.hostname in _COMMIT_PATHS and re.fullmatch(r"[\w./-]+", path):
        return f"https://{parts.hostname}/{path}/{_COMMIT_PATHS[parts.hostname]}/"
    return ""
