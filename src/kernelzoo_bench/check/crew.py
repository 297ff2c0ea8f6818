"""A check's processes: who runs when, so that only one is on the device while it is timed."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from multiprocessing.connection import wait
from typing import Any

from ..history.judgements import BASE, HEAD, Examination, Failure
from ..history.pairs import Pair, Reading
from ..history.records import CaseId, Conditions
from ..history.traces import Trace
from ..history.units import counted
from ..measure.card import cards
from ..measure.gpu import Gpu
from ..measure.host import uses_triton
from .remote import Remote, RemoteError, stop_all
from .roles import Brief, Builder, Examiner, Timer

_START_SECONDS = 60
_MOST_BUILDERS = 16
_MOST_PAIRS_AT_ONCE = 6
# A process's CUDA context takes about half a gigabyte before it holds anything.
_CARD_BYTES_PER_PAIR = 12 << 30
_ROOM_MARGIN = 1.25
_BASELINE_ROOM = 4


class _Failed(Exception):
    def __init__(self, side: int, error: RemoteError) -> None:
        self.failure, self.output = Failure(side, str(error)), error.output


class Crew:
    def __init__(
        self,
        briefs: tuple[Brief, Brief],
        timeout_seconds: Mapping[str, float],
        say: Callable[[str], None],
        say_output: Callable[[str], None] = lambda output: None,
    ) -> None:
        self._briefs, self._timeout_seconds = briefs, timeout_seconds
        self._say, self._say_output = say, say_output
        self._gpu: Gpu | None = None
        self._room_bytes: dict[str, int] = {}

    def examine(self, cases: Sequence[CaseId]) -> tuple[Conditions, dict[str, list[Examination]]]:
        """Judge and trace each case on both sides. Raises `RemoteError` if that cannot begin."""
        untouched = {card.uuid: card.state(own_processes=0) for card in cards()}
        with _hired([partial(Examiner, brief) for brief in self._briefs]) as examiners:
            for answer in (answers := _together(examiners, "describe", seconds=_START_SECONDS)):
                if isinstance(answer, RemoteError):
                    raise answer
            conditions, self._gpu = answers[HEAD]
            own = [s for uuid, s in untouched.items() if uuid[:8] == conditions.card_id]
            conditions = replace(conditions, card=own[0] if own else None, package_digest=None)
            built = self._build(cases)
            self._say(f"Checking the results of {counted(len(cases), 'case')}")
            return conditions, {str(case): self._examine(examiners, case, built) for case in cases}

    def time(
        self, cases: Sequence[tuple[CaseId, bool]], pairs: int, turns: int
    ) -> dict[str, list[Pair] | Failure]:
        """Time each case, with its baseline if the flag says so, in `pairs` of new processes."""
        at_once = _MOST_PAIRS_AT_ONCE
        if self._gpu:
            at_once = max(1, min(at_once, self._gpu.memory_bytes // _CARD_BYTES_PER_PAIR))
        timed: dict[str, list[Pair] | Failure] = {}
        for done in range(0, pairs, at_once):
            # The sides take turns at starting first, and so at the memory that the first gets.
            sides = [(n + n // 2) % 2 for n in range(2 * done, 2 * min(pairs, done + at_once))]
            with _hired([partial(Timer, self._briefs[side]) for side in sides]) as timers:
                team = list(zip(sides, timers, strict=True))
                for case, baseline in cases:
                    if isinstance(so_far := timed.get(str(case), []), list):
                        # Each time anew, since a process grows with every kernel that it loads.
                        answers = _together(timers, "free_bytes", seconds=_START_SECONDS)
                        free_bytes = min(a if isinstance(a, int) else 0 for a in answers)
                        new = self._time(team, case, baseline, turns, free_bytes)
                        timed[str(case)] = so_far + new if isinstance(new, list) else new
        return timed

    def _build(self, cases: Sequence[CaseId]) -> dict[tuple[int, str], Trace]:
        if not any(uses_triton(brief.side.package) for brief in self._briefs):
            return {}
        gpu = self._gpu or Gpu()
        self._say(f"Compiling for sm_{gpu.capability}")
        # From opposite ends, since each side finds in the cache what the other left unchanged.
        queues = [list(reversed(cases)), list(cases)]
        cores = len(os.sched_getaffinity(0))
        sides = [BASE, HEAD] * max(1, min(cores, _MOST_BUILDERS, 2 * len(cases)) // 2)
        built: dict[tuple[int, str], Trace] = {}
        busy: dict[Remote, tuple[int, CaseId]] = {}

        def hand_out(builder: Remote, side: int) -> None:
            if queues[side]:
                busy[builder] = side, (case := queues[side].pop())
                builder.ask("build", case, seconds=self._seconds(case))

        with _hired([partial(Builder, self._briefs[side], gpu) for side in sides]) as builders:
            for builder, side in zip(builders, sides, strict=True):
                hand_out(builder, side)
            while busy:
                side, case = busy.pop(builder := _first_to_answer(list(busy)))
                try:
                    built[side, str(case)] = builder.answer()
                except RemoteError as error:
                    self._say_output(error.output)
                    built[side, str(case)] = Trace(case, "failed", str(error))
                hand_out(builder, side)
        return built

    def _examine(
        self, examiners: list[Remote], case: CaseId, built: dict[tuple[int, str], Trace]
    ) -> list[Examination]:
        seconds = self._seconds(case)
        answers = _together(examiners, "examine", case, seconds=seconds)
        for side, examiner in enumerate(examiners):
            if _short_of_memory(answers[side]):  # The other side may have had it.
                answers[side] = _together([examiner], "examine", case, seconds=seconds)[0]
        examinations = []
        for side, (examiner, found) in enumerate(zip(examiners, answers, strict=True)):
            if isinstance(found, RemoteError):
                self._say_output(found.output)
                found = Examination("failed", str(found))
            if found.status in ("ok", "wrong"):
                found = replace(found, trace=self._trace(examiner, case))
            if self._gpu is None:
                found = replace(found, compiled=built.get((side, str(case))))
            examinations.append(found)
        return examinations

    def _trace(self, examiner: Remote, case: CaseId) -> Trace:
        try:
            answer: tuple[Trace, int] = examiner.call("trace", case, seconds=self._seconds(case))
        except RemoteError as error:
            self._say_output(error.output)
            return Trace(case, "failed", str(error))
        trace, room_bytes = answer
        self._room_bytes[str(case)] = max(room_bytes, self._room_bytes.get(str(case), 0))
        return trace

    def _time(
        self,
        team: list[tuple[int, Remote]],
        case: CaseId,
        baseline: bool,
        turns: int,
        free_bytes: int,
    ) -> list[Pair] | Failure:
        room = self._room_bytes.get(str(case), 0) * _ROOM_MARGIN
        fit = free_bytes / max(1, room * (_BASELINE_ROOM if baseline else 1))
        size = max(1, 2 * int(min(len(team), fit) // 2))
        readings: list[list[Reading]] = []
        try:
            for first in range(0, len(team), size):
                readings += self._take_turns(team[first : first + size], case, baseline, turns)
        except _Failed as failed:
            self._say_output(failed.output)
            stop_all([timer for _, timer in team])  # Some still hold the case.
            crowded = size > 1 and _short_of_memory(failed.failure.reason)
            if baseline or crowded:  # Neither is the commit's fault.
                return self._time(team, case, False, turns, 0 if crowded else free_bytes)
            return failed.failure
        by_side: list[list[list[Reading]]] = [[], []]
        for (side, _), own in zip(team, readings, strict=True):
            by_side[side].append(own)
        return [Pair(base, head) for base, head in zip(*by_side, strict=True)]

    def _take_turns(
        self, team: list[tuple[int, Remote]], case: CaseId, baseline: bool, turns: int
    ) -> list[list[Reading]]:
        """Neighbours in `team` are a pair, unless the card has room for only one process."""

        def ask(members: list[tuple[int, Remote]], *request: Any) -> list[Any]:
            answers = _together([t for _, t in members], *request, seconds=self._seconds(case))
            for (side, _), answer in zip(members, answers, strict=True):
                if isinstance(answer, RemoteError):
                    raise _Failed(side, answer)
            return answers

        ask(team, "prepare", case, baseline)
        readings: list[list[Reading]] = [[] for _ in team]
        for turn in range(turns):
            for first in range(0, len(team), 2):
                pair = range(first, min(first + 2, len(team)))
                for member in reversed(pair) if turn % 2 else pair:
                    readings[member] += ask([team[member]], "read")
        ask(team, "release")
        return readings

    def _seconds(self, case: CaseId) -> float:
        return self._timeout_seconds[case.suite]


@contextmanager
def _hired(makers: Sequence[Callable[[], object]]) -> Iterator[list[Remote]]:
    remotes = [Remote(make) for make in makers]
    try:
        yield remotes
    finally:
        stop_all(remotes)


def _together(remotes: list[Remote], method: str, *arguments: object, seconds: float) -> list[Any]:
    """Return each one's answer, or its `RemoteError`."""
    for remote in remotes:
        remote.ask(method, *arguments, seconds=seconds)
    answers = []
    for remote in remotes:
        try:
            answers.append(remote.answer())
        except RemoteError as error:
            answers.append(error)
    return answers


def _first_to_answer(remotes: list[Remote]) -> Remote:
    due = min(remotes, key=lambda remote: remote.deadline)
    ready = wait([s for r in remotes for s in r.signals], max(0, due.deadline - time.monotonic()))
    return next((r for r in remotes if any(s in ready for s in r.signals)), due)


def _short_of_memory(answer: object) -> bool:
    text = answer.reason if isinstance(answer, Examination) else str(answer)
    return "out of memory" in text or "GiB of GPU memory" in text
