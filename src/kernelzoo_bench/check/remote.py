"""An object that lives in a process of its own, which a crash or a hang costs and nothing more.

A check starts dozens of processes, and importing torch takes each several seconds. So they are
forked from one that has done that, and has started neither CUDA nor the package.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any
from unittest import mock

from ..measure.failures import ending, summary

_CONTEXT = multiprocessing.get_context("forkserver")
_START_SECONDS = 300


class RemoteError(Exception):
    """The call raised, or its process died or hung. The next call gets a new process."""

    def __init__(self, reason: str, output: str = "") -> None:
        super().__init__(reason)
        self.output = output


def preload(modules: Sequence[str]) -> None:
    """Start importing what every process will need. Only the first call has an effect."""
    _CONTEXT.set_forkserver_preload([__name__, *modules])
    # torch's usual way of asking for a GPU would start the driver, which no fork survives.
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        # The interpreter is for debugging, and its timings say nothing about a kernel.
        os.environ.pop("TRITON_INTERPRET", None)
        # The tracker removes the locks of a process that was killed, and need not say so.
        quiet = "ignore::UserWarning:multiprocessing.resource_tracker"
        os.environ["PYTHONWARNINGS"] = f"{quiet},{os.environ.get('PYTHONWARNINGS', '')}".rstrip(",")
        multiprocessing.forkserver.ensure_running()


def preload_roles(compiles: bool) -> None:
    preload([f"{__package__}.{module}" for module in ("roles", *["warm"] * compiles)])


class Remote:
    """`ask` and `answer` are separate, so that several processes can work at once."""

    def __init__(self, make: Callable[[], object]) -> None:
        self._make = make
        self._process: Any = None
        self.deadline = 0.0

    def ask(self, method: str, *arguments: object, seconds: float) -> None:
        if self._process is None:
            self._start()
        # The process keeps the time itself, since only it knows when it is ready to begin.
        self._seconds, self.deadline = seconds, time.monotonic() + seconds + _START_SECONDS
        with suppress(OSError):  # `answer` reports how it ended.
            self._pipe.send((method, arguments, seconds))

    def answer(self) -> Any:
        late = f"no result within {self._seconds:g} s"
        if not wait(self.signals, max(0, self.deadline - time.monotonic())):
            raise self._failure(late)
        # A process that it started can hold the pipe open after it.
        with suppress(EOFError, OSError):
            if self._pipe.poll():
                succeeded, value = self._pipe.recv()
                if succeeded:
                    return value
                raise self._failure(value)
        self._process.join(5)
        code = self._process.exitcode or 0
        raise self._failure(late if code == -signal.SIGALRM else ending(code))

    def call(self, method: str, *arguments: object, seconds: float) -> Any:
        self.ask(method, *arguments, seconds=seconds)
        return self.answer()

    @property
    def signals(self) -> list[Any]:
        """What becomes ready when `answer` would not wait."""
        return [self._pipe, self._process.sentinel]

    def stop(self) -> None:
        stop_all([self])

    def _start(self) -> None:
        self._log = tempfile.NamedTemporaryFile(prefix="kernelzoo-", suffix=".log")  # noqa: SIM115
        self._pipe, theirs = _CONTEXT.Pipe()
        process = _CONTEXT.Process(target=_serve, args=(theirs, self._log.name, self._make))
        process.start()
        self._process = process
        theirs.close()

    def _failure(self, reason: str) -> RemoteError:
        output = Path(self._log.name).read_text(errors="replace")
        self.stop()
        return RemoteError(reason, output)


def stop_all(remotes: Sequence[Remote]) -> None:
    running = [remote for remote in remotes if remote._process is not None]
    for remote in running:
        with suppress(ProcessLookupError):
            os.killpg(remote._process.pid, signal.SIGKILL)
        remote._process.kill()  # It may not have its own group yet.
    for remote in running:
        remote._process.join()
        remote._process = None
        remote._pipe.close()
        remote._log.close()


def _serve(pipe: "Connection[Any, Any]", log: str, make: Callable[[], object]) -> None:
    os.setpgid(0, 0)
    threading.Thread(target=_end_with_the_check, daemon=True).start()
    with Path(log).open("ab") as file:  # Kernels and compilers print.
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    served = None
    while True:
        method, arguments, seconds = pipe.recv()
        try:
            served = served or make()
            signal.setitimer(signal.ITIMER_REAL, seconds)
            value = getattr(served, method)(*arguments)
            signal.setitimer(signal.ITIMER_REAL, 0)
            pipe.send((True, value))
        except Exception as error:
            traceback.print_exc()
            pipe.send((False, summary(error)))


def _end_with_the_check() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)
