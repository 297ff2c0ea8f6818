"""`kernelzoo history`: the steps in a folder of results, in the order of a branch's commits."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ...schema.errors import UserError
from ...stats.change_points import LEAST_POINTS
from ...store.git import GitError, Repository
from ...store.results import Result, Results, read_results
from ...suite.policy import Policy
from .. import findings
from ..findings import Effect, Finding
from ..rules.history_steps import Change, History, find_changes


@dataclass(frozen=True)
class HistoryReport:
    history: History
    subjects: dict[str, str]
    notes: list[str]

    @property
    def exit_code(self) -> int:
        if any(change.outcome in ("slower", "failing") for change in self.history.changes):
            return 1
        return 0 if self.history.judged else 2

    @property
    def summary(self) -> str:
        history = self.history
        counts = Counter(change.outcome for change in history.changes).most_common()
        tally = ", ".join(f"{count} {outcome}" for outcome, count in counts) or "no steps"
        short = f" {history.too_short} more have too few points; a timing needs {LEAST_POINTS}."
        return f"Judged {history.judged} series: {tally}.{short if history.too_short else ''}"

    def chapters(self) -> Iterator[tuple[str, list[Finding]]]:
        """One for each commit on each machine, oldest first."""
        by_commit = defaultdict(list)
        for change in self.history.changes:
            by_commit[change.first_after].append(change)
        for result in sorted(by_commit, key=lambda r: (r.machine, r.environment, r.date_ms)):
            subject = f' "{text}"' if (text := self.subjects.get(result.commit)) else ""
            title = f"{result.commit[:8]}{subject} on {result.machine} ({result.environment})"
            yield title, findings.grouped(map(_effect, by_commit[result]))


_UNCONFIRMED = "Only the newest commit shows this. `kernelzoo bisect` can confirm it."


def _effect(change: Change) -> Effect:
    note = f"measured before at {change.last_before.commit[:8]}"
    if change.newest and change.outcome == "slower":
        note += f". {_UNCONFIRMED}"
    return Effect(
        change.outcome, change.subject, change.metric, change.ratio, [*change.causes], note
    )


def query_history(
    folder: Path,
    policy: Policy,
    repository: Repository,
    *,
    wanted: Callable[[str], bool],
    machine: str | None,
    branch: str | None,
    since: str | None,
    derived: bool,
) -> HistoryReport:
    subjects, notes = _ancestors(repository, branch), []

    def order(by_date: list[Result]) -> list[Result]:
        own = _on_machine(by_date, machine)
        place = {commit: number for number, commit in enumerate(subjects)}
        if not (known := [result for result in own if result.commit in place]):
            return own  # Another project's, or a clone too shallow to tell.
        if left_out := len(own) - len(known):
            name = branch or "HEAD"
            notes.append(f"Left out: {left_out} result(s) of commits that {name} does not have.")
        return sorted(known, key=lambda result: place[result.commit])

    results = read_results(folder, order)
    history = find_changes(results, policy, wanted, derived)
    if since:
        is_later = _after(since, results, repository, subjects)
        history = replace(history, changes=[c for c in history.changes if is_later(c.first_after)])
    return HistoryReport(
        history, subjects, [*notes, *(f"Skipped {text}" for text in results.skipped)]
    )


def _ancestors(repository: Repository, branch: str | None) -> dict[str, str]:
    try:
        return repository.ancestors(repository.commit(branch or "HEAD"))
    except GitError as error:
        if branch:
            raise UserError(f"--branch: {error}") from None
        return {}


def _on_machine(results: list[Result], machine: str | None) -> list[Result]:
    known = sorted({result.machine for result in results})
    if machine and machine not in known:
        raise UserError(f"-m is {machine!r}; expected one of {', '.join(known)}")
    return [result for result in results if machine in (None, result.machine)]


def _after(
    since: str, results: Results, repository: Repository, subjects: dict[str, str]
) -> Callable[[Result], bool]:
    if any(result.commit in subjects for result in results.results):
        try:
            earlier = repository.ancestors(repository.commit(since))
        except GitError as error:
            raise UserError(f"--since: {error}") from None
        return lambda result: result.commit not in earlier
    dates = {r.commit: r.date_ms for r in results.results if r.commit.startswith(since)}
    if len(dates) != 1:
        raise UserError(f"--since is {since!r}; expected the hash of one measured commit")
    return lambda result: result.date_ms > max(dates.values())
