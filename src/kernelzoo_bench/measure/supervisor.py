"""Runs cases in a worker process, and replaces the worker when a case kills or hangs it."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

from msgspec import convert

from ..history.records import CaseId, Conditions, Measurement
from ..history.traces import Trace
from .effort import FULL, Effort
from .failures import ending

_START_SECONDS = 300


class WorkerError(Exception):
    """The worker stopped answering."""


class Supervisor:
    def __init__(
        self,
        benchmark_dir: Path,
        *,
        package: str = "kernelzoo",
        build: str | None = None,
        python: str = sys.executable,
        environ: Mapping[str, str] = os.environ,
    ) -> None:
        worker = [python, "-P", "-m", "kernelzoo_bench.measure.worker"]
        self._command = [*worker, str(os.getpid()), str(benchmark_dir.resolve()), package]
        self._command += [build] if build else []
        # The interpreter is for debugging, and its timings say nothing about a kernel.
        self._environ = {k: v for k, v in environ.items() if k != "TRITON_INTERPRET"}
        # Peers that build at first call look for the `ninja` installed beside them.
        self._environ["PATH"] = (
            f"{environ.get('PATH', '')}{os.pathsep}{Path(sys.executable).parent}"
        )
        self._worker: _Worker | None = None
        self.output = ""
        """What the worker printed during the last case."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop(patience_seconds=0 if exception[0] else 5)

    def start(self) -> Conditions:
        return self._running().conditions

    def measure(
        self,
        case: CaseId,
        *,
        timeout_seconds: float,
        effort: Effort = FULL,
        any_size: bool = False,
        hub_peers: Sequence[str] = (),
        waited: bool = False,
    ) -> Measurement:
        """Measure `case`. A peer that brings the worker down is left out of a second try."""
        without: dict[str, str] = {}
        request = {
            "case": asdict(case),
            "task": "measure",
            "waited": waited,
            "effort": asdict(effort),
            "any_size": any_size,
            "without": without,
            "hub_peers": list(hub_peers),
        }
        while True:
            result, stage = self._ask(request, timeout_seconds)
            measurement = (
                Measurement(case, "failed", result)
                if isinstance(result, str)
                else convert(result, Measurement)
            )
            if measurement.status != "failed":
                return measurement
            if not stage["peer"]:
                return replace(measurement, reason=f"{measurement.reason} (in {stage['stage']})")
            without[stage["stage"]] = measurement.reason

    def trace(self, case: CaseId, *, timeout_seconds: float) -> Trace:
        """Find what `case` runs. A supervisor that traces must not measure, before or after."""
        result, _ = self._ask({"case": asdict(case), "task": "trace"}, timeout_seconds)
        return Trace(case, "failed", result) if isinstance(result, str) else convert(result, Trace)

    def rehearse(self, case: CaseId, timeout_seconds: float, peers: bool) -> str:
        """Compile `case`, and return why that failed, if it did. Do not measure afterwards."""
        request = {"case": asdict(case), "task": "rehearse", "peers": peers}
        result, _ = self._ask(request, timeout_seconds)
        return result if isinstance(result, str) else str(result["reason"])

    def _ask(
        self, request: Mapping[str, object], timeout_seconds: float
    ) -> tuple[dict[str, Any] | str, dict[str, Any]]:
        """Return the result or why there is none, and the last stage that the worker announced."""
        worker = self._running()
        deadline = time.monotonic() + timeout_seconds
        stage: dict[str, Any] = {"stage": "the case's declaration", "peer": False}
        try:
            worker.send(request)
            while "stage" in (reply := worker.receive(deadline)):
                stage = reply
            result, healthy = reply["result"], reply["healthy"]
        except TimeoutError:
            result, healthy = f"no result within {timeout_seconds:g} s", False
        except WorkerError as error:
            result, healthy = str(error), False
        self.output = worker.new_output()
        if not healthy:
            self._stop()
        return result, stage

    def _running(self) -> "_Worker":
        if self._worker is None:
            self._worker = _Worker(self._command, self._environ)
        return self._worker

    def _stop(self, patience_seconds: float = 0) -> None:
        if self._worker is not None:
            self._worker.stop(patience_seconds)
            self._worker = None


class _Worker:
    def __init__(self, command: list[str], environ: dict[str, str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._log_read = 0
        self._unread = b""
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environ,
            bufsize=0,
            process_group=0,
        )
        try:
            ready = self.receive(time.monotonic() + _START_SECONDS)
        except (WorkerError, TimeoutError) as error:
            output = self.new_output()
            self.stop(0)
            raise WorkerError(f"could not start measuring: {error}\n{output}") from None
        self.conditions = convert(ready["conditions"], Conditions)

    def send(self, request: Mapping[str, object]) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # `receive` reports how it ended.
            self._process.stdin.write(json.dumps(request).encode() + b"\n")

    def receive(self, deadline: float) -> dict[str, Any]:
        assert self._process.stdout
        while b"\n" not in self._unread:
            if time.monotonic() > deadline:
                raise TimeoutError("the worker did not answer")
            # Polling too, since a process that the worker forked can hold the pipe open after it.
            readable = select.select([self._process.stdout], [], [], 0.5)[0]
            chunk = self._process.stdout.read(1 << 16) if readable else b""
            if not chunk and (readable or self._process.poll() is not None):
                raise WorkerError(ending(self._process.wait()))
            self._unread += chunk
        line, _, self._unread = self._unread.partition(b"\n")
        reply: dict[str, Any] = json.loads(line)
        return reply

    def new_output(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        text = os.pread(self._log.fileno(), size - self._log_read, self._log_read)
        self._log_read = size
        return text.decode(errors="replace")

    def stop(self, patience_seconds: float) -> None:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.close()
        # A clean exit lets a profiler that wraps the command collect the worker's trace.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience_seconds)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._process.stdout.close()
        self._log.close()
