"""Measure many commits at once, one job to a GPU."""

import shutil
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from submitit.core.utils import UncompletedJobError

from .clusters import Cluster
from .job import Job
from .measurer import Measured

_POLL_SECONDS = 0.2


def run_jobs(
    jobs: list[Job],
    cluster: Cluster,
    retries: int,
    say: Callable[[str], None],
    on_measured: Callable[[Job], None],
) -> dict[str, Measured | str]:
    """Return each commit's last outcome. A job that is tried again takes up the finished cases."""
    waiting, free = deque(jobs), deque(cluster.slots)
    running: list[tuple[Job, str, Any]] = []
    attempts = Counter[str]()
    failed_on: dict[str, str] = {}
    outcomes: dict[str, Measured | str] = {}
    try:
        while waiting or running:
            for job in list(waiting):
                # A card that has failed a job may be at fault, so the job waits for another.
                shunned = failed_on.get(job.commit) if len(set(cluster.slots)) > 1 else None
                if (slot := next((own for own in free if own != shunned), None)) is not None:
                    running.append((job, slot, cluster.submit(job, slot)))
                    waiting.remove(job)
                    free.remove(slot)
            for job, slot, submitted in [own for own in running if cluster.has_ended(own[2])]:
                running.remove((job, slot, submitted))
                free.append(slot)
                attempts[job.commit] += 1
                outcome = _outcome(submitted)
                clean = isinstance(outcome, Measured) and outcome.clean
                text = outcome.summary if isinstance(outcome, Measured) else f"failed: {outcome}"
                if not clean and attempts[job.commit] <= retries:
                    say(f"{job.commit[:8]} {text}. Trying again")
                    failed_on[job.commit] = slot
                    waiting.append(job)
                    continue
                outcomes[job.commit] = outcome
                say(f"{job.commit[:8]} {text} [{len(outcomes)}/{len(jobs)}]")
                shutil.rmtree(job.env_dir, ignore_errors=True)
                if clean:
                    on_measured(job)
            time.sleep(_POLL_SECONDS)
    finally:
        for _, _, submitted in running:
            submitted.cancel(check=False)
    return outcomes


def _outcome(submitted: Any) -> Measured | str:
    see = f"(see {submitted.paths.stdout})"
    if not submitted.paths.result_pickle.exists():
        return f"its job ended without a result {see}"
    try:
        outcome: Measured | str = submitted.result()
    except UncompletedJobError:
        return f"its job raised an error or ran out of time {see}"
    return outcome
