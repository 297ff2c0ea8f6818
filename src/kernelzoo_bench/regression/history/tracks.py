"""A history split so that nothing is mixed: one track for each branch, machine and environment."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ...schema.records import is_cpu
from ...store.jsonl import JournalError
from ...store.results import Result, Results, ResultsError, check_size
from ...store.watch_log import NAME, WatchLog, WatchState
from ...suite.policy import Policy
from ..rules.history_steps import History, find_changes


@dataclass(frozen=True)
class Branch:
    name: str
    """Empty where there is no repository."""
    subjects: Mapping[str, str]
    """Of its commits, oldest first."""

    @cached_property
    def place(self) -> dict[str, int]:
        return {commit: number for number, commit in enumerate(self.subjects)}

    def first_from(self, commit: str, results: Sequence[Result]) -> int:
        """Return the index of the first of `results` at or after `commit`, or their number."""
        return bisect_left(results, self.place[commit], key=lambda r: self.place[r.commit])

    @cached_property
    def tip(self) -> str:
        return list(self.subjects)[-1]


@dataclass(frozen=True, eq=False)
class Track:
    branch: Branch
    machine: str
    environment: str
    results: Results
    policy: Policy
    watched: WatchState = field(default_factory=WatchState)

    @property
    def newest(self) -> Result:
        return self.results.results[-1]

    @property
    def on_cpu(self) -> bool:
        return is_cpu(self.newest.params.get("device"))

    @cached_property
    def history(self) -> History:
        return find_changes(self.results, self.policy, derived=True)


def by_date(results: Results) -> Branch:
    """Stand in for a repository."""
    return Branch("", dict.fromkeys((result.commit for result in results.results), ""))


def read_watched(folder: Path, skipped: list[str]) -> dict[str, WatchState]:
    """Return each machine's log, and add to `skipped` what could not be read."""
    found = {}
    for path in sorted(folder.glob(f"*/{NAME}")):
        try:
            check_size(path)
            watched = found[path.parent.name] = WatchLog(path).read()
        except (OSError, ResultsError, JournalError) as error:
            skipped.append(f"{path}: {str(error).removeprefix(f'{path} ')}")
        else:
            if damaged := watched.unreadable_lines:
                skipped.append(f"{path}: {len(damaged)} damaged line(s), from line {damaged[0]}")
    return found


def split(
    results: Results, branches: list[Branch], policy: Policy, watched: Mapping[str, WatchState]
) -> Iterator[Track]:
    """Within a branch, GPUs come first, and then whatever has measured the newest commit."""
    for branch in branches:
        lines = defaultdict(list)
        for result in results.results:
            if result.commit in branch.place:
                lines[result.machine, result.environment].append(result)
        tracks = []
        for (machine, environment), own in sorted(lines.items()):
            own.sort(key=lambda result: branch.place[result.commit])
            log = watched.get(machine, WatchState())
            tracks.append(Track(branch, machine, environment, results.only(own), policy, log))
        yield from sorted(tracks, key=lambda t: (t.on_cpu, -t.branch.place[t.newest.commit]))
