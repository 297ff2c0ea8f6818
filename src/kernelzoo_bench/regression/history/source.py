"""What a site is built from, with or without a project and a repository."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ...schema.units import counted
from ...store.git import Repository
from ...store.results import NoResults, Results, read_results
from ...suite.policy import Policy
from ...suite.waivers import Waivers
from . import tracks
from .branches import Branch
from .tracks import Track


@dataclass(frozen=True)
class Source:
    title: str
    results_dir: Path
    repository: Repository | None = None
    tips: Mapping[str, str] = field(default_factory=dict)
    """The commit of each branch to show. The first is the one whose health heads the site."""
    unconfigured: str | None = None
    """The one of those that is only checked out. It speaks for neither the badges nor the feed."""
    source_paths: tuple[str, ...] = ()
    commit_url: str = ""
    """What a commit's hash is appended to."""
    site_url: str = ""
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
        Branch.at(name, tip, source.repository, source.source_paths)
        for name, tip in source.tips.items()
        if source.repository
    ]
    watched = tracks.read_watched(source.results_dir, results.skipped)
    if not any(result.commit in branch.place for result in results.results for branch in branches):
        branches = [Branch.by_date(results)]  # Another project's, or a clone too shallow to tell.
    return Loaded(source, results, list(tracks.split(results, branches, source.policy, watched)))
