"""Before a commit is measured on a GPU, compile whatever has not been compiled here yet."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from asv.console import log

from ...measure import host, peer_choice
from ...suite.precompiling import precompile_cases, precompile_jobs, workers_for
from ...suite.runner import CaseRunner
from ...workers.worker import Job, WorkerError, stop_all
from ..progress import Progress
from .cells import Cell

_NOTES = "compiled.txt"
_MOST_NOTES = 20_000
_CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


def compile_missing(
    cells: Sequence[Cell],
    env: Any,
    folder: Path,
    new_runner: Callable[[Mapping[str, str]], CaseRunner],
    later: Sequence[CaseRunner],
    progress: Progress,
) -> None:
    """`folder` keeps notes of what the caches should hold.

    The `later` runners import meanwhile. Only the first of them will run the peers.
    """
    cases = [(cell.case, cell.timeout) for cell in cells if cell.case]
    notes = folder / _NOTES
    known = notes.read_text(errors="replace").split() if notes.is_file() else []
    setting, package = _setting(env.name), getattr(env, "package_digest", None)
    seen, jobs, new = set(known), [], []
    for case, seconds in cases:
        peers, ours = (_note(setting, case, code) for code in ("peers", package))
        if ours not in seen:
            jobs += precompile_jobs(case, seconds, peers not in seen)
            new += [peers, ours]
    with_peers = any(job.arguments[1] for job in jobs)
    firsts = list({case.suite: case for case, _ in cases}.values())
    longest = max(seconds for _, seconds in cases)
    for runner in later:
        runner.worker.ask(Job("prepare", (firsts, with_peers and runner is later[0]), longest))
    if workers := workers_for(len(jobs)):

        def report(line: str) -> None:
            log.debug(line)
            progress.step()

        with progress.stage("Compiling", len(new) // 2, steps=len(jobs)):
            progress.doing(f"compiling in {workers} processes")
            precompile_cases(jobs, new_runner, workers, report)
    for runner in later:
        with suppress(WorkerError):  # It shows when a case runs.
            # One that waits on the card would count as someone else there.
            if not runner.worker.answer() and runner is not later[0]:
                stop_all([runner.worker])
    with suppress(OSError):
        notes.write_text("\n".join(list(dict.fromkeys([*known, *new]))[-_MOST_NOTES:]))


def _setting(environment: str) -> tuple[object, ...]:
    """Inductor's cache is in /tmp, and may not outlast a restart."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    variables = [os.environ.get(name) for name in _CACHE_VARIABLES]
    with_peers = peer_choice.choice() != "none"  # Those that tune are never precompiled.
    machine = host.library_versions(), boot.is_file() and boot.read_text()
    return environment, machine, variables, with_peers


def _note(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
