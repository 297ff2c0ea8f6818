"""Before a commit is measured on a GPU, compile whatever has not been compiled here yet."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from asv.console import log

from ..history.records import CaseId
from ..measure import ahead, host
from ..measure.supervisor import Supervisor

_NOTES = "compiled.txt"
_MOST_NOTES = 20_000
_CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


def compile_missing(
    cases: Sequence[tuple[CaseId, float]],
    env: Any,
    folder: Path,
    new_supervisor: Callable[[Mapping[str, str]], Supervisor],
) -> None:
    """Each case comes with its timeout. `folder` keeps notes of what the caches should hold."""
    notes = folder / _NOTES
    known = notes.read_text(errors="replace").split() if notes.is_file() else []
    setting, package = _setting(env.name), getattr(env, "package_digest", None)
    seen, errands, new = set(known), [], []
    for case, seconds in cases:
        peers, ours = (_note(setting, case, code) for code in ("peers", package))
        if ours not in seen:
            errands.append(ahead.Errand(case, seconds, peers not in seen))
            new += [peers, ours]
    if workers := ahead.workers_for(len(errands)):
        _say(f"Compiling {len(errands)} cases in {workers} processes")
        ahead.compile_ahead(errands, new_supervisor, workers, _say)
    with suppress(OSError):
        notes.write_text("\n".join(list(dict.fromkeys([*known, *new]))[-_MOST_NOTES:]))


def _say(text: str) -> None:
    log.info(text)
    log.flush()


def _setting(environment: str) -> tuple[object, ...]:
    """Inductor's cache is in /tmp, and may not outlast a restart."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    variables = [os.environ.get(name) for name in _CACHE_VARIABLES]
    return environment, host.library_versions(), variables, boot.is_file() and boot.read_text()


def _note(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
