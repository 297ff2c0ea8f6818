"""A worker: an object in a process of its own, so that a crash or a hang costs only one job.

The object is its role, and a job is a call of one of its methods. After a job raises, crashes or
times out, the next one gets a new process. A role can ask for that too, by setting `usable` to
False.
"""

import multiprocessing
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.reduction import send_handle
from typing import IO, Any

from ..schema.errors import UserError
from .failures import ending
from .launchers import Launcher, Process

_START_SECONDS = 300
# A worker's own child can hold its socket open after it has died, so the owner polls too.
_POLL_SECONDS = 0.5
_EXIT_SECONDS = 5


class WorkerError(UserError):
    """A job gave no result. `output` is what the worker printed meanwhile."""

    def __init__(self, reason: str, output: str = "") -> None:
        super().__init__(reason)
        self.reason, self.output = reason, output


class StartError(WorkerError):
    """The worker never got as far as its first job."""

    def __str__(self) -> str:
        return f"could not start measuring: {self.reason}\n{self.output}"


@dataclass(frozen=True)
class Job:
    method: str
    arguments: tuple[Any, ...] = ()
    timeout_seconds: float = 60
    """Counted from when the worker is ready."""


class Worker:
    """`ask` and `answer` are separate, so that several workers can be busy at once."""

    def __init__(self, launcher: Launcher, role: str, *arguments: object) -> None:
        """`role` is "module:Class", so that the owner need not import it, nor torch."""
        self._launcher, self._role = launcher, (role, arguments)
        self._process: Process | None = None
        self._log: IO[bytes] | None = None
        self._unread = ""
        self.progress: Any = None
        """The last thing that the current job gave to `report_progress`."""

    def ask(self, job: Job) -> None:
        if self._process is None:
            self._start()
        self._job, self.progress = job, None
        self._outcome: tuple[Any] | WorkerError | None = None
        self._deadline = time.monotonic() + (job.timeout_seconds if self._ready else _START_SECONDS)
        with suppress(OSError):  # `answer` reports how it ended.
            self._connection.send((job.method, job.arguments))

    def answer(self) -> Any:
        """Wait for the job's result, or raise `WorkerError`."""
        first_to_answer([self])
        if isinstance(self._outcome, WorkerError):
            raise self._outcome
        assert self._outcome
        return self._outcome[0]

    def call(self, job: Job) -> Any:
        self.ask(job)
        return self.answer()

    def has_answer(self) -> bool:
        if self._outcome is None:
            assert self._process
            exit_code = self._process.poll()  # First, so that its last message is not missed.
            try:
                while self._outcome is None and self._connection.poll():
                    self._receive(*self._connection.recv())
            except (EOFError, OSError):
                exit_code = 0
                with suppress(subprocess.TimeoutExpired):
                    exit_code = self._process.wait(_EXIT_SECONDS)
            if self._outcome is None and exit_code is not None:
                self._fail(ending(exit_code))
            elif self._outcome is None and time.monotonic() > self._deadline:
                limit = self._job.timeout_seconds if self._ready else _START_SECONDS
                self._fail(f"no result within {limit:g} s")
        return self._outcome is not None

    def new_output(self) -> str:
        """Return what it has printed since this was last asked, or since its last error."""
        self._read_log()
        text, self._unread = self._unread, ""
        return text

    def _start(self) -> None:
        self._log, self._log_read = tempfile.TemporaryFile(), 0  # noqa: SIM115
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process, self._ready = self._launcher(theirs, self._log.fileno()), False
        with suppress(OSError):
            send_handle(self._connection, self._log.fileno(), self._process.pid)
            self._connection.send(self._role)

    def _receive(self, kind: str, value: Any) -> None:
        if kind == "ready":
            self._ready, self._deadline = True, time.monotonic() + self._job.timeout_seconds
        elif kind == "progress":
            self.progress = value
        elif kind == "error":
            self._fail(value)
        else:
            self._outcome = (value,)
            if kind == "last result":
                stop_all([self])

    def _fail(self, reason: str) -> None:
        stop_all([self])
        self._outcome = (WorkerError if self._ready else StartError)(reason, self.new_output())

    def _read_log(self) -> None:
        if self._log:
            size = os.fstat(self._log.fileno()).st_size
            new = os.pread(self._log.fileno(), size - self._log_read, self._log_read)
            self._unread, self._log_read = self._unread + new.decode(errors="replace"), size


def first_to_answer(workers: Sequence[Worker]) -> Worker:
    while True:
        for worker in workers:
            if worker.has_answer():
                return worker
        wait([worker._connection for worker in workers], _POLL_SECONDS)


def stop_all(workers: Iterable[Worker], gently: bool = False) -> None:
    """`gently` gives them time to exit, so that a profiler round the command gets their traces."""
    running = [(worker, worker._process) for worker in workers if worker._process]
    if gently:
        deadline = time.monotonic() + _EXIT_SECONDS
        for worker, _ in running:
            worker._connection.close()
        for _, process in running:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
    for _, process in running:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()  # It may not have its own group yet.
    for worker, process in running:
        process.wait()
        worker._read_log()
        assert worker._log
        worker._log.close()
        worker._connection.close()
        worker._process = worker._log = None
