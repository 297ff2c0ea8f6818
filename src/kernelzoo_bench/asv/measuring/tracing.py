"""After a commit's cases are measured, store what each of them runs."""

import os
from collections import deque
from collections.abc import Callable

from asv.console import log

from ...schema.records import Measurement
from ...schema.traces import Trace
from ...store.journal import Journal
from ...suite.runner import CaseRunner
from ...workers.pool import running, share_out
from ...workers.worker import Job, StartError, WorkerError
from ..progress import Progress

_MOST_COMPILERS = 8
_CASES_PER_COMPILER = 4


def add_traces(
    cases: list[tuple[Measurement, float]],
    new_runner: Callable[[], CaseRunner],
    journal: Journal,
    progress: Progress,
    *,
    on_cpu: bool,
    uses_triton: bool,
) -> None:
    """Each case comes with its timeout. A CPU compiles for a GPU, cases too large for it too."""
    wanted = ("ok", "wrong", "skipped") if on_cpu else ("ok", "wrong")
    waiting = deque(Job("trace", (m.case,), seconds) for m, seconds in cases if m.status in wanted)
    if not waiting or (on_cpu and not uses_triton):
        return
    title = "Compiling, for sm_90," if on_cpu else "Tracing"
    cores = min(len(os.sched_getaffinity(0)), _MOST_COMPILERS) if on_cpu else 1
    count = max(1, min(cores, len(waiting) // _CASES_PER_COMPILER))
    reasons: set[str] = set()
    workers = [new_runner().worker for _ in range(count)]
    with progress.stage(title, len(waiting)), running(workers) as pool:
        for done in share_out(dict.fromkeys(pool, waiting)):
            (case,), trace = done.job.arguments, done.answer
            if isinstance(trace, StartError):
                progress.say(f"Could not trace: {trace}", log.warning)
                return
            if isinstance(trace, WorkerError):
                trace = Trace(case, "failed", trace.reason)
            journal.add_trace(trace)
            progress.step()
            progress.doing(f"{len(waiting)} more to trace", anew=False)
            if trace.status == "failed" and trace.reason not in reasons:
                reasons.add(trace.reason)
                progress.say(f"Could not trace {case}: {trace.reason}", log.warning)
