"""The two ways to start a worker: in a new Python, or as a fork of one that has imported torch."""

import multiprocessing
import multiprocessing.forkserver
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol, cast
from unittest import mock

from .child import serve

_FORK_SERVER = multiprocessing.get_context("forkserver")
# The interpreter is for debugging, and its timings say nothing about a kernel.
_INTERPRET = "TRITON_INTERPRET"


class Process(Protocol):
    """The part of `subprocess.Popen` that a worker's owner uses."""

    pid: int

    def poll(self) -> int | None: ...

    def wait(self, timeout: float | None = None) -> int: ...

    def kill(self) -> None: ...


Launcher = Callable[["Connection[Any, Any]", int], Process]
"""Starts a process that serves the connection. It also gets the descriptor of the worker's log."""


def new_python(python: str = sys.executable, environ: Mapping[str, str] = os.environ) -> Launcher:
    """For a worker that needs its own environment, such as the one that holds a commit."""
    variables = {name: value for name, value in environ.items() if name != _INTERPRET}
    # Peers that build at their first call look for the `ninja` installed beside them.
    variables["PATH"] = f"{environ.get('PATH', '')}{os.pathsep}{Path(sys.executable).parent}"
    script = f"from {serve.__module__} import serve_descriptor; serve_descriptor()"

    def launch(connection: "Connection[Any, Any]", log: int) -> Process:
        return subprocess.Popen(
            [python, "-P", "-c", script, str(connection.fileno()), str(os.getpid())],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=variables,
            pass_fds=[connection.fileno()],
            process_group=0,
        )

    return launch


def start_fork_server(modules: Sequence[str]) -> None:
    """Start importing what every `forked` worker will need. Only the first call has an effect.

    A check starts dozens of workers, and importing torch would take each several seconds. The
    `modules` must start neither CUDA nor the measured package.
    """
    _FORK_SERVER.set_forkserver_preload([f"{__package__}.tether_server", __name__, *modules])
    # torch's usual way of asking for a GPU would start the driver, which no fork survives.
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        os.environ.pop(_INTERPRET, None)
        # Python's resource tracker removes the locks of a killed process, and need not say so.
        quiet = "ignore::UserWarning:multiprocessing.resource_tracker"
        os.environ["PYTHONWARNINGS"] = f"{quiet},{os.environ.get('PYTHONWARNINGS', '')}".rstrip(",")
        multiprocessing.forkserver.ensure_running()


def forked(connection: "Connection[Any, Any]", log: int) -> Process:
    return _Forked(connection)


class _Forked:
    def __init__(self, connection: "Connection[Any, Any]") -> None:
        self._process = _FORK_SERVER.Process(target=serve, args=(connection,))
        self._process.start()
        self.pid = cast(int, self._process.pid)

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self, timeout: float | None = None) -> int:
        self._process.join(timeout)
        if self._process.exitcode is None:
            raise subprocess.TimeoutExpired("worker", timeout or 0)
        return self._process.exitcode

    def kill(self) -> None:
        self._process.kill()
