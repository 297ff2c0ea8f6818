"""Measure a suspected regression again, and find the commit that brought it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ..asv.project import Project
from ..check import remote
from ..check.bisection import follow
from ..history.changes import Change
from ..history.readings import Reading
from ..history.records import CaseId
from ..history.report import Report
from ..history.results import read_results
from ..history.tracks import Track
from ..history.units import counted
from ..history.watch_log import Inquiry, Ruling
from ..measure.host import installed_version
from . import rulings
from .measurer import Measurer, NotMeasured, case_pattern
from .memo import Memo

_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class Inquirer:
    project: Project
    measurer: Measurer
    memo: Memo
    say: Callable[[str], None]
    _probed: set[tuple[str, ...]] = field(default_factory=set)

    def inquire(self, track: Track, suspects: list[Change]) -> list[Inquiry]:
        """Return nothing if it has only narrowed the range, by storing a point inside it."""
        good, bad = suspects[0].last_before.commit, suspects[0].first_after.commit
        blank = Inquiry(track.environment, good, bad, [])
        checkable = [change for change in suspects if _is_checkable(change, track)]
        own = checkable or suspects
        self.say(f"Suspect: {counted(len(own), 'figure')} between {good[:8]} and {bad[:8]}")
        return (self._by_checks if checkable else self._by_runs)(track, own, blank)

    def _by_checks(self, track: Track, suspects: list[Change], blank: Inquiry) -> list[Inquiry]:
        good, bad = blank.good, blank.bad
        # A commit that leaves the package alone cannot change a figure.
        commits = self.project.repository.line(f"{good}..{bad}", self.project.package_dirs)
        found, rest = [], [Ruling(c.subject, c.figure, "dismissed") for c in suspects]
        if commits:
            cases = {c.subject: c.first_after.journal.cases[c.subject].case for c in suspects}
            check = partial(self._check, track)
            overall = check(good, commits[-1], list(cases.values()))
            for finding in rulings.worth_following(overall):
                end = follow(check, good, commits, overall, finding, self.say)
                own = list(rulings.confirmed(finding, end))
                found.append(
                    replace(blank, rulings=own, culprits=end.suspects, crept=not end.confirmed)
                )
            settled = {(ruling.case, ruling.figure) for i in found for ruling in i.rulings}
            rest = [
                rulings.unconfirmed(c, overall)
                for c in suspects
                if (c.subject, c.figure) not in settled
            ]
        if mishaps := [r.case for r in rest if r.verdict == "dismissed" and not r.figure]:
            self._repeat(bad, [case_pattern(case) for case in mishaps])
        return [*found, replace(blank, rulings=rest)] if rest else found

    def _check(self, track: Track, base: str, head: str, cases: Sequence[CaseId]) -> Report:
        def check() -> Report:
            remote.preload_roles(self.project.uses_triton)
            from ..check.checker import (
                Checker,
            )  # Imports torch, which an idle service does without.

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
            self.measurer.manners.wait(self.say)
            try:
                with self.project.exclusive():
                    return checker(base, head, cases)
            except remote.RemoteError as error:
                raise NotMeasured(f"could not start a check: {error}") from None

        return self.memo.once(check, "check", base, head, *map(str, cases))

    def _by_runs(self, track: Track, suspects: list[Change], blank: Inquiry) -> list[Inquiry]:
        """For what a check cannot measure: plain asv benchmarks, and pinned environments."""
        readings = [track.history.readings[change.series] for change in suspects if change.series]
        patterns = sorted({_pattern(reading) for reading in readings})
        commits = self.project.repository.line(f"{blank.good}..{blank.bad}") or [blank.bad]
        stored = {result.commit for reading in readings for result in reading.series}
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
        for change, reading in zip(suspects, readings, strict=True):
            values = {result.commit: value for result, value in fresh.get(reading.key, {}).items()}
            found.append(_ruling(change, reading, values.get(blank.good), values.get(blank.bad)))
        guilty = any(ruling.verdict == "confirmed" for ruling in found)
        return [replace(blank, rulings=found, culprits=commits if guilty else [])]

    def _repeat(self, commit: str, patterns: list[str]) -> None:
        self.memo.once(partial(self.measurer.repeat, commit, patterns), "run", commit, *patterns)


def _is_checkable(change: Change, track: Track) -> bool:
    """A check runs a kernel's case, on the libraries of this process."""
    result = change.first_after
    pins = {name: result.params.get(name) for name in ("torch", "triton")}
    usual = all(pin in (None, "", installed_version(name)) for name, pin in pins.items())
    of_a_case = change.series is not None and track.history.readings[change.series].of_a_case
    return usual and of_a_case and not result.env_vars and change.subject in result.journal.cases


def _pattern(reading: Reading) -> str:
    key = reading.key
    return case_pattern(key.case) if reading.of_a_case else f"^{re.escape(key.name)}$"


def _ruling(change: Change, reading: Reading, old: float | None, new: float | None) -> Ruling:
    ruling = Ruling(change.subject, change.figure, "confirmed", causes=[*change.causes])
    if old is None or (new is None and change.outcome != "failing"):
        return replace(ruling, verdict="unclear", causes=[])
    if new is None:
        return ruling
    suspected = abs((change.after or 0) - (change.before or 0))
    least = max(suspected / 2, abs(old) * reading.threshold)
    if change.outcome == "failing" or reading.sign * (new - old) < least:
        return replace(ruling, verdict="dismissed", causes=[])
    own = [cause for cause in change.causes if cause.kind not in ("environment", "machine")]
    return replace(ruling, ratio=new / old if min(old, new) > 0 else None, causes=own)
