"""Compile many cases side by side, before one worker measures them in turn.

Nothing that is measured depends on this. What it misses, that worker compiles when it gets there.
"""

import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from ..schema.records import CaseId
from ..workers.pool import running, share_out
from ..workers.worker import Job, StartError
from .runner import CaseRunner

_MOST_WORKERS = 16
_JOBS_PER_WORKER = 2
_HOST_BYTES_PER_WORKER = 4 << 30
# Or Inductor starts a process for each core, in every worker.
_VARIABLES = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}


def workers_for(jobs: int) -> int:
    """Return how many to start, or 0 where they would save nothing."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _HOST_BYTES_PER_WORKER
    count = min(_MOST_WORKERS, len(os.sched_getaffinity(0)), memory, jobs // _JOBS_PER_WORKER)
    return count if count > 2 else 0


def precompile_jobs(case: CaseId, timeout_seconds: float, peers: bool = True) -> list[Job]:
    """The peers have a job of their own, since the longest job decides when all are done."""
    return [Job("precompile", (case, own), timeout_seconds) for own in (False, True)[: 1 + peers]]


def _longest_first(jobs: Sequence[Job]) -> list[Job]:
    """A module's peers may build a library that the rest wait for, and a suite shares kernels."""
    firsts: dict[tuple[bool, str], Job] = {}
    for job in jobs:
        case, peers = job.arguments
        firsts.setdefault((peers, case.suite.partition(".")[0] if peers else case.suite), job)
    return sorted(jobs, key=lambda job: (job not in firsts.values(), not job.arguments[1]))


def precompile_cases(
    jobs: Sequence[Job],
    new_runner: Callable[[Mapping[str, str]], CaseRunner],
    workers: int,
    report: Callable[[str], object],
) -> None:
    """`new_runner` takes variables for its worker's environment."""
    waiting, retried = deque(_longest_first(jobs)), []
    with running([new_runner(_VARIABLES).worker for _ in range(workers)]) as pool:
        for done in share_out(dict.fromkeys(pool, waiting)):
            if isinstance(done.answer, StartError):
                return  # The worker that measures will say why.
            failure = done.answer.reason
            # The other workers may have been holding the memory.
            if "out of memory" in failure and done.job not in retried:
                retried.append(done.job)
                waiting.append(done.job)
            else:
                outcome = f"not compiled ({failure})" if failure else "compiled"
                case, peers = done.job.arguments
                report(f"{'The peers of ' * peers}{case} {outcome}, {done.seconds:.0f} s")
