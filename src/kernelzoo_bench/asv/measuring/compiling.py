"""Before a commit is measured on a GPU, compile whatever has not been compiled here yet."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from asv.console import log

from ...measure import host, peer_choice
from ...schema.records import CaseId
from ...suite.precompiling import precompile_cases, precompile_job, workers_for
from ...suite.runner import CaseRunner
from ..progress import Progress

_NOTES = "compiled.txt"
_MOST_NOTES = 20_000
_CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", peer_choice.VARIABLE)


def compile_missing(
    cases: Sequence[tuple[CaseId, float]],
    env: Any,
    folder: Path,
    new_runner: Callable[[Mapping[str, str]], CaseRunner],
    progress: Progress,
) -> None:
    """Each case comes with its timeout. `folder` keeps notes of what the caches should hold."""
    notes = folder / _NOTES
    known = notes.read_text(errors="replace").split() if notes.is_file() else []
    setting, package = _setting(env.name), getattr(env, "package_digest", None)
    seen, jobs, new = set(known), [], []
    for case, seconds in cases:
        peers, ours = (_note(setting, case, code) for code in ("peers", package))
        if ours not in seen:
            jobs.append(precompile_job(case, seconds, peers not in seen))
            new += [peers, ours]
    if workers := workers_for(len(jobs)):

        def report(line: str) -> None:
            log.debug(line)
            progress.step()

        with progress.stage("Compiling", len(jobs)):
            progress.doing(f"compiling in {workers} processes")
            precompile_cases(jobs, new_runner, workers, report)
    with suppress(OSError):
        notes.write_text("\n".join(list(dict.fromkeys([*known, *new]))[-_MOST_NOTES:]))


def _setting(environment: str) -> tuple[object, ...]:
    """Inductor's cache is in /tmp, and may not outlast a restart."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    variables = [os.environ.get(name) for name in _CACHE_VARIABLES]
    return environment, host.library_versions(), variables, boot.is_file() and boot.read_text()


def _note(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
