"""A check's workers: who runs when, so that only one is on the device while it is timed."""

import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...measure.card import cards
from ...schema.comparisons import BASE, HEAD, Examination, Failure
from ...schema.gpu import Gpu
from ...schema.pairs import Pair, Reading
from ...schema.records import CaseId, Conditions
from ...schema.traces import Trace
from ...schema.units import counted
from ...store.packages import uses_triton
from ...suite.sides import WorkerConfig
from ...workers.launchers import forked, new_python, start_fork_server
from ...workers.pool import ask_all, running, share_out
from ...workers.worker import Job, StartError, Worker, WorkerError, stop_all

_ROLES = f"{__package__}.roles"
_MOST_BUILDERS = 16
_MOST_PAIRS_AT_ONCE = 6
# A process's CUDA context takes about half a gigabyte before it holds anything.
_CARD_BYTES_PER_PAIR = 12 << 30
_ROOM_MARGIN = 1.25
_BASELINE_ROOM = 4


def preload_workers(compiles: bool) -> None:
    """Start importing what the workers will need, while the caller goes on."""
    start_fork_server([_ROLES, *[f"{__package__}.preload"] * compiles])


class _Failed(Exception):
    def __init__(self, side: int, error: WorkerError) -> None:
        self.failure, self.output = Failure(side, error.reason), error.output


class CheckPool:
    def __init__(
        self,
        configs: tuple[WorkerConfig, WorkerConfig],
        timeout_seconds: Mapping[str, float],
        say: Callable[[str], None],
        say_output: Callable[[str], None] = lambda output: None,
    ) -> None:
        self._configs, self._timeout_seconds = configs, timeout_seconds
        self._say, self._say_output = say, say_output
        self.versions: list[dict[str, str]] = [{}, {}]
        """Those of each side's libraries, once it has been examined."""
        self._gpu: Gpu | None = None
        self._room_bytes: dict[str, int] = {}

    def examine(self, cases: Sequence[CaseId]) -> tuple[Conditions, dict[str, list[Examination]]]:
        """Judge and trace each case on both sides. Raises `WorkerError` if that cannot begin."""
        untouched = {card.uuid: card.state(own_processes=0) for card in cards()}
        with running([self._worker("Examiner", side) for side in (BASE, HEAD)]) as examiners:
            for answer in (answers := ask_all(examiners, Job("describe"))):
                if isinstance(answer, WorkerError):
                    raise StartError(answer.reason, answer.output)
            conditions, self._gpu = answers[HEAD]
            self.versions = [answer[0].versions for answer in answers]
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
            with running([self._worker("Timer", side) for side in sides]) as timers:
                team = list(zip(sides, timers, strict=True))
                for case, baseline in cases:
                    if isinstance(so_far := timed.get(str(case), []), list):
                        # Each time anew, since a process grows with every kernel that it loads.
                        answers = ask_all(timers, Job("free_bytes"))
                        free_bytes = min(a if isinstance(a, int) else 0 for a in answers)
                        new = self._time(team, case, baseline, turns, free_bytes)
                        timed[str(case)] = so_far + new if isinstance(new, list) else new
        return timed

    def _build(self, cases: Sequence[CaseId]) -> dict[tuple[int, str], Trace]:
        if not any(uses_triton(config.side.installed.root) for config in self._configs):
            return {}
        gpu = self._gpu or Gpu()
        self._say(f"Compiling for sm_{gpu.capability}")
        # From opposite ends, since each side finds in the cache what the other left unchanged.
        jobs = [self._job("build", case) for case in cases]
        queues = deque(jobs), deque(reversed(jobs))
        cores = len(os.sched_getaffinity(0))
        sides = [BASE, HEAD] * max(1, min(cores, _MOST_BUILDERS, 2 * len(cases)) // 2)
        side_of = {self._worker("Builder", side, gpu): side for side in sides}
        built: dict[tuple[int, str], Trace] = {}
        with running(list(side_of)):
            for done in share_out({builder: queues[side] for builder, side in side_of.items()}):
                (case,), trace = done.job.arguments, done.answer
                if isinstance(trace, WorkerError):
                    self._say_output(trace.output)
                    trace = Trace(case, "failed", trace.reason)
                built[side_of[done.worker], str(case)] = trace
        return built

    def _examine(
        self, examiners: Sequence[Worker], case: CaseId, built: dict[tuple[int, str], Trace]
    ) -> list[Examination]:
        job = self._job("examine", case)
        answers = ask_all(examiners, job)
        for side, examiner in enumerate(examiners):
            if _short_of_memory(answers[side]):  # The other side may have had it.
                answers[side] = ask_all([examiner], job)[0]
        examinations = []
        for side, (examiner, found) in enumerate(zip(examiners, answers, strict=True)):
            if isinstance(found, WorkerError):
                self._say_output(found.output)
                found = Examination("failed", found.reason)
            if found.status in ("ok", "wrong"):
                found = replace(found, trace=self._trace(examiner, case))
            if self._gpu is None:
                found = replace(found, compiled=built.get((side, str(case))))
            examinations.append(found)
        return examinations

    def _trace(self, examiner: Worker, case: CaseId) -> Trace:
        try:
            answer: tuple[Trace, int] = examiner.call(self._job("trace", case))
        except WorkerError as error:
            self._say_output(error.output)
            return Trace(case, "failed", error.reason)
        trace, room_bytes = answer
        self._room_bytes[str(case)] = max(room_bytes, self._room_bytes.get(str(case), 0))
        return trace

    def _time(
        self,
        team: list[tuple[int, Worker]],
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
        self, team: list[tuple[int, Worker]], case: CaseId, baseline: bool, turns: int
    ) -> list[list[Reading]]:
        """Neighbours in `team` are a pair, unless the card has room for only one process."""

        def ask(members: list[tuple[int, Worker]], method: str, *arguments: Any) -> list[Any]:
            job = Job(method, arguments, self._timeout_seconds[case.suite])
            answers = ask_all([timer for _, timer in members], job)
            for (side, _), answer in zip(members, answers, strict=True):
                if isinstance(answer, WorkerError):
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

    def _worker(self, role: str, side: int, *arguments: object) -> Worker:
        # The fork server has imported the host's torch and Triton.
        python = self._configs[side].side.python
        launcher = new_python(str(python), _without_search_path()) if python else forked
        return Worker(launcher, f"{_ROLES}:{role}", self._configs[side], *arguments)

    def _job(self, method: str, case: CaseId) -> Job:
        return Job(method, (case,), self._timeout_seconds[case.suite])


def _without_search_path() -> dict[str, str]:
    """It would come before the pinned packages."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def _short_of_memory(answer: object) -> bool:
    text = answer.reason if isinstance(answer, Examination | WorkerError) else str(answer)
    return "out of memory" in text or "GiB of GPU memory" in text
