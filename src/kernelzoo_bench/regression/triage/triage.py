"""Measure a suspected regression again, and find the commit that brought it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from ...measure.host import installed_version
from ...schema.records import CaseId
from ...schema.triage import TriageRecord, TriageResult
from ...schema.units import counted
from ...store.checkpoint import Checkpoint
from ...store.results import read_results
from ...suite.project import Project
from ...workers.worker import WorkerError
from ..check.bisection import follow
from ..check.checker import Checker
from ..check.pool import preload_workers
from ..check.result import CheckResult
from ..history.steps import Change
from ..history.tracks import Track
from ..history.trends import Trend
from . import conclusions
from .suspects import ends

_TIMEOUT_SECONDS = 300


class NotMeasured(Exception):
    """asv could not run. A commit whose cases fail has been measured."""


def case_pattern(case: str) -> str:
    """Return the `-b` that selects every benchmark of a kernel's case."""
    suite, _, params = case.partition("(")
    return rf"^{re.escape(suite)}\.\w+{'' if params == ')' else re.escape(f'({params}')}$"


class Remeasurer(Protocol):
    """Stores runs of a commit. Either method may raise `NotMeasured`."""

    def complete(self, commit: str, patterns: Sequence[str]) -> object: ...

    def repeat(self, commit: str, patterns: Sequence[str]) -> None: ...

    def wait_for_the_gpu(self) -> object: ...


@dataclass(frozen=True)
class Triage:
    project: Project
    measurer: Remeasurer
    checkpoint: Checkpoint
    say: Callable[[str], None]
    _probed: set[tuple[str, ...]] = field(default_factory=set)

    def investigate(self, track: Track, suspects: list[Change]) -> list[TriageRecord]:
        """Return nothing if it has only narrowed the range, by storing a point inside it."""
        good, bad = ends(suspects)
        blank = TriageRecord(track.environment, good, bad, [])
        checkable = [change for change in suspects if _is_checkable(change, track)]
        own = checkable or suspects
        self.say(f"Suspect: {counted(len(own), 'metric')} between {good[:8]} and {bad[:8]}")
        return (self._by_checks if checkable else self._by_runs)(track, own, blank)

    def _by_checks(
        self, track: Track, suspects: list[Change], blank: TriageRecord
    ) -> list[TriageRecord]:
        good, bad = blank.good, blank.bad
        # A commit that leaves the package alone cannot change a metric.
        commits = self.project.repository.line(f"{good}..{bad}", self.project.source_paths)
        found, rest = [], [TriageResult(c.subject, c.metric, "dismissed") for c in suspects]
        if commits:
            cases = {c.subject: c.first_after.journal.cases[c.subject].case for c in suspects}
            check = partial(self._check, track)
            overall = check(good, commits[-1], list(cases.values()))
            for finding in conclusions.worth_following(overall):
                end = follow(check, good, commits, overall, finding, self.say)
                own = list(conclusions.confirmed(finding, end))
                found.append(
                    replace(blank, results=own, culprits=end.suspects, crept=not end.confirmed)
                )
            settled = {(triaged.case, triaged.metric) for i in found for triaged in i.results}
            rest = [
                conclusions.unconfirmed(c, overall)
                for c in suspects
                if (c.subject, c.metric) not in settled
            ]
        if mishaps := [r.case for r in rest if r.verdict == "dismissed" and not r.metric]:
            self._repeat(bad, [case_pattern(case) for case in mishaps])
        return [*found, replace(blank, results=rest)] if rest else found

    def _check(self, track: Track, base: str, head: str, cases: Sequence[CaseId]) -> CheckResult:
        def check() -> CheckResult:
            preload_workers(self.project.uses_triton)

            traits = {
                c.suite: track.results.benchmarks.get(f"{c.suite}.track_latency", {}) for c in cases
            }
            timeouts = {
                suite: own.get("timeout", _TIMEOUT_SECONDS) for suite, own in traits.items()
            }
            # Whether a regression is accepted depends on its culprit's config, not on today's.
            policy, folder = replace(track.policy, accept=()), self.project.benchmark_dir
            checker = Checker(
                self.project, policy, folder, timeouts, False, self.say, lambda _: None
            )
            self.measurer.wait_for_the_gpu()
            try:
                with self.project.exclusive():
                    return checker(base, head, cases)
            except WorkerError as error:
                raise NotMeasured(f"could not start a check: {error.reason}") from None

        return self.checkpoint.once(check, "check", base, head, *map(str, cases))

    def _by_runs(
        self, track: Track, suspects: list[Change], blank: TriageRecord
    ) -> list[TriageRecord]:
        """For what a check cannot measure: plain asv benchmarks, and pinned environments."""
        trends = [track.trends[change.series] for change in suspects if change.series]
        patterns = sorted({_pattern(trend) for trend in trends})
        commits = self.project.repository.line(f"{blank.good}..{blank.bad}") or [blank.bad]
        stored = {result.commit for trend in trends for result in trend.series}
        untried = [
            c for c in commits[:-1] if c not in stored and (c, *patterns) not in self._probed
        ]
        if untried:
            middle = untried[len(untried) // 2]
            self._probed.add((middle, *patterns))
            self.say(f"Measuring {middle[:8]} to narrow it down")
            try:
                self.measurer.complete(middle, patterns)
            except NotMeasured as error:
                self.say(f"Stepping round {middle[:8]}: {error}")
            return []
        for commit in (blank.good, blank.bad):
            self._repeat(commit, patterns)
        fresh = read_results(self.project.results_dir).series
        found = []
        for change, trend in zip(suspects, trends, strict=True):
            values = {result.commit: value for result, value in fresh.get(trend.key, {}).items()}
            found.append(
                conclusions.after_rerun(
                    change, trend, values.get(blank.good), values.get(blank.bad)
                )
            )
        guilty = any(triaged.verdict == "confirmed" for triaged in found)
        return [replace(blank, results=found, culprits=commits if guilty else [])]

    def _repeat(self, commit: str, patterns: list[str]) -> None:
        self.checkpoint.once(
            partial(self.measurer.repeat, commit, patterns), "run", commit, *patterns
        )


def _is_checkable(change: Change, track: Track) -> bool:
    """A check runs a kernel's case, on the libraries of this process."""
    result = change.first_after
    pins = {name: result.params.get(name) for name in ("torch", "triton")}
    usual = all(pin in (None, "", installed_version(name)) for name, pin in pins.items())
    of_a_case = change.series is not None and track.trends[change.series].of_a_case
    return usual and of_a_case and not result.env_vars and change.subject in result.journal.cases


def _pattern(trend: Trend) -> str:
    key = trend.key
    return case_pattern(key.case) if trend.of_a_case else f"^{re.escape(key.name)}$"
