"""A history split so that nothing is mixed: a track for each branch, machine and environment."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ...schema.records import is_cpu
from ...store.jsonl import JournalError
from ...store.results import IMPORTED, Result, Results, ResultsError, SeriesId, check_size
from ...store.watch_log import NAME, WatchLog, WatchState
from ...suite.policy import Policy
from .branches import Branch
from .staircase import Staircase
from .steps import Change, find_changes, staircases_of
from .trends import Trend

# A machine is retired once others have gone on without it for this many commits and days.
_RETIRING_COMMITS, _RETIRING_DAYS = 10, 14


@dataclass(frozen=True, eq=False)
class Track:
    branch: Branch
    machine: str
    environment: str
    """The newest, where the track goes on across an upgrade."""
    results: Results
    policy: Policy
    watched: WatchState = field(default_factory=WatchState)
    retired: str = ""
    """Why it is no longer measured, if it is not."""
    derived: bool = True
    """Whether `changes` has those of speedups and the like too."""

    @cached_property
    def newest(self) -> Result:
        return _newest(self.results.results, self.branch)

    @property
    def on_cpu(self) -> bool:
        return _on_cpu(self.newest)

    @cached_property
    def staircases(self) -> dict[SeriesId, Staircase]:
        return staircases_of(self.results, self.branch, self.policy)

    @cached_property
    def trends(self) -> dict[SeriesId, Trend]:
        return {key: staircase.trend for key, staircase in self.staircases.items()}

    @cached_property
    def changes(self) -> list[Change]:
        own = {k: s for k, s in self.staircases.items() if self.derived or not s.trend.derived}
        return find_changes(self.results, self.branch, own)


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
        on_branch = [result for result in results.results if result.commit in branch.place]
        for result in sorted(on_branch, key=lambda result: branch.place[result.commit]):
            lines[result.machine, result.environment].append(result)
        tracks = []
        for own in _joined([lines[key] for key in sorted(lines)], branch):
            machine, environment = own[-1].setting
            log = watched.get(machine, WatchState())
            retired = _retirement(_newest(own, branch), on_branch, branch)
            tracks.append(
                Track(branch, machine, environment, results.only(own), policy, log, retired)
            )
        yield from sorted(tracks, key=lambda t: (t.on_cpu, -t.branch.place[t.newest.commit]))


def _joined(lines: list[list[Result]], branch: Branch) -> list[list[Result]]:
    """Go on with an environment that starts where another ended. They may share that one commit.

    The environments of a matrix run side by side, and stay apart.
    """
    place, joined = branch.place, list[list[Result]]()
    for line in sorted(lines, key=lambda line: (place[line[0].commit], place[line[-1].commit])):
        first = line[0]
        ended = [
            own
            for own in joined
            if (own[-1].machine, own[-1].env_vars) == (first.machine, first.env_vars)
            and IMPORTED not in (own[-1].environment, first.environment)
            and place[own[-1].commit] <= place[first.commit]
            and own[0].commit != line[-1].commit
        ]
        if ended:
            max(ended, key=lambda own: _likeness(own[-1], first, branch)).extend(line)
        else:
            joined.append(list(line))
    return sorted(joined, key=lambda line: line[-1].setting)


def _likeness(last: Result, first: Result, branch: Branch) -> tuple[int, int]:
    shared = sum(value == last.params.get(name) for name, value in first.params.items())
    return branch.place[last.commit], shared


def _newest(results: list[Result], branch: Branch) -> Result:
    return next((r for r in reversed(results) if r.commit in branch.line), results[-1])


def _on_cpu(result: Result) -> bool:
    return is_cpu(result.params.get("device"))


def _retirement(last: Result, every: list[Result], branch: Branch) -> str:
    """A CPU's runs do not retire a GPU."""
    place = branch.place
    later = [r for r in every if place[r.commit] > place[last.commit] and r.commit in branch.line]
    moved_on = {r.environment for r in later if r.machine == last.machine}
    moved_on = set() if last.environment == IMPORTED else moved_on - {IMPORTED}
    # The environments of a matrix take turns at being the last to finish.
    beside = {r.environment for r in every if (r.machine, r.commit) == (last.machine, last.commit)}
    if moved_on - beside or (moved_on and len({r.commit for r in later}) >= _RETIRING_COMMITS):
        return "This machine has moved on to another environment."
    rivals = [result for result in later if _on_cpu(last) or not _on_cpu(result)]
    days = (max((result.date_ms for result in rivals), default=0) - last.date_ms) / 86_400_000
    if len({result.commit for result in rivals}) >= _RETIRING_COMMITS and days >= _RETIRING_DAYS:
        return f"Other machines have gone on for {days:.0f} days without this one."
    return ""
