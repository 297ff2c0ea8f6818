"""Compile many cases side by side, before one worker measures them in turn.

Nothing that is measured depends on this. What it misses, that worker compiles when it gets there.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from threading import Lock

from ..history.records import CaseId
from .supervisor import Supervisor, WorkerError

_MOST_WORKERS = 14
_CASES_PER_WORKER = 2
_HOST_BYTES_PER_WORKER = 4 << 30
# Or Inductor starts a process for each core, in every worker.
_VARIABLES = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Errand:
    case: CaseId
    timeout_seconds: float
    peers: bool = True


def workers_for(cases: int) -> int:
    """Return how many to start, or 0 where they would save nothing."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _HOST_BYTES_PER_WORKER
    count = min(_MOST_WORKERS, len(os.sched_getaffinity(0)), memory, cases // _CASES_PER_WORKER)
    return count if count > 2 else 0


def compile_ahead(
    errands: Sequence[Errand],
    new_supervisor: Callable[[Mapping[str, str]], Supervisor],
    workers: int,
    report: Callable[[str], object],
) -> None:
    """`new_supervisor` takes variables for its worker's environment."""
    # A suite's first case goes early, since a peer may build a library that the rest wait for.
    firsts = list({errand.case.suite: errand for errand in reversed(errands)}.values())
    waiting = deque((errand, 1) for errand in [*firsts, *(e for e in errands if e not in firsts)])
    reporting = Lock()

    def work(supervisor: Supervisor) -> None:
        with suppress(WorkerError, IndexError), supervisor:
            while True:
                (errand, tries), start = waiting.popleft(), time.monotonic()
                failure = supervisor.rehearse(errand.case, errand.timeout_seconds, errand.peers)
                if tries == 1 and "out of memory" in failure:  # The others may have had it.
                    waiting.append((errand, 2))
                else:
                    outcome = f"not compiled ({failure})" if failure else "compiled"
                    with reporting:
                        report(f"{errand.case} {outcome}, {time.monotonic() - start:.0f} s")

    with ThreadPoolExecutor(workers) as threads:
        try:
            list(threads.map(work, [new_supervisor(_VARIABLES) for _ in range(workers)]))
        finally:
            waiting.clear()
