"""After a commit's cases are measured, store what each of them runs."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Lock

from asv import util
from asv.console import log

from ..history.journal import Journal
from ..history.records import Measurement
from ..measure.supervisor import Supervisor, WorkerError

_MOST_COMPILERS = 8
_CASES_PER_COMPILER = 4


def add_traces(
    cases: list[tuple[Measurement, float]],
    new_supervisor: Callable[[], Supervisor],
    journal: Journal,
    *,
    on_cpu: bool,
    uses_triton: bool,
) -> None:
    """Each case comes with its timeout. A CPU compiles for a GPU, cases too large for it too."""
    wanted = ("ok", "wrong", "skipped") if on_cpu else ("ok", "wrong")
    waiting = [(m.case, seconds) for m, seconds in reversed(cases) if m.status in wanted]
    if not waiting or (on_cpu and not uses_triton):
        return
    log.info(f"{'Compiling for sm_90' if on_cpu else 'Tracing'}: {len(waiting)} case(s)")
    log.flush()
    cores = min(len(os.sched_getaffinity(0)), _MOST_COMPILERS) if on_cpu else 1
    count = max(1, min(cores, len(waiting) // _CASES_PER_COMPILER))
    lock = Lock()

    def work(supervisor: Supervisor) -> None:
        with supervisor:
            while True:
                with lock:
                    if not waiting:
                        return
                    case, seconds = waiting.pop()
                trace = supervisor.trace(case, timeout_seconds=seconds)
                with lock:
                    journal.add_trace(trace)
                    if trace.status == "failed":
                        log.warning(f"Could not trace {case}: {trace.reason}")

    with ThreadPoolExecutor(count) as threads:
        try:
            list(threads.map(work, [new_supervisor() for _ in range(count)]))
        except WorkerError as error:
            log.warning(f"Could not trace: {error}")
        except KeyboardInterrupt:
            with lock:
                waiting.clear()
            raise util.UserError("Interrupted. The next run takes up the finished cases.") from None
