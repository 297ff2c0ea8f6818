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

_MOST_WORKERS = 14
_CASES_PER_WORKER = 2
_HOST_BYTES_PER_WORKER = 4 << 30
# Or Inductor starts a process for each core, in every worker.
_VARIABLES = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}


def workers_for(cases: int) -> int:
    """Return how many to start, or 0 where they would save nothing."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _HOST_BYTES_PER_WORKER
    count = min(_MOST_WORKERS, len(os.sched_getaffinity(0)), memory, cases // _CASES_PER_WORKER)
    return count if count > 2 else 0


def precompile_job(case: CaseId, timeout_seconds: float, peers: bool = True) -> Job:
    return Job("precompile", (case, peers), timeout_seconds)


def precompile_cases(
    jobs: Sequence[Job],
    new_runner: Callable[[Mapping[str, str]], CaseRunner],
    workers: int,
    report: Callable[[str], object],
) -> None:
    """`new_runner` takes variables for its worker's environment."""
    # A suite's first case goes early, since a peer may build a library that the rest wait for.
    firsts = list({job.arguments[0].suite: job for job in reversed(jobs)}.values())
    waiting, retried = deque([*firsts, *(job for job in jobs if job not in firsts)]), []
    with running([new_runner(_VARIABLES).worker for _ in range(workers)], gently=True) as pool:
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
                report(f"{done.job.arguments[0]} {outcome}, {done.seconds:.0f} s")
