"""Measure many commits at once, one job to a GPU."""

import shutil
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..asv.project import AsvProject
from ..schema.errors import UserError
from ..schema.units import counted
from ..store.checkpoint import Checkpoint
from ..store.git import GitError
from .clusters import Cluster, Local, Slurm
from .idle import IdlePolicy
from .job import BackfillJob
from .measurer import Measured

_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class BackfillOptions:
    patterns: Sequence[str]
    idle_policy: IdlePolicy
    executor: str | None
    """Either "slurm" or "local". By default Slurm, if it is there or has been given options."""
    slurm_options: Sequence[tuple[str, str]]
    jobs: int | None
    retries: int
    timeout_minutes: int


def backfill(
    project: AsvProject, commits: list[str], options: BackfillOptions, say: Callable[[str], None]
) -> tuple[list[str], list[str]]:
    """Return the commits with cases that fail or are wrong, and those that were not measured.

    The same request resumes after a kill.
    """
    slurm = options.slurm_options
    executor = options.executor or ("slurm" if shutil.which("sbatch") or slurm else "local")
    if slurm and executor != "slurm":
        raise UserError("--slurm has no meaning with --executor local")
    folder = project.env_dir / "backfill"
    # Which machine a job lands on is not known here, so only an unfinished back-fill is trusted.
    finished = Checkpoint(folder / "finished")
    request = [executor, *options.patterns, *map(str, slurm)]
    jobs = [
        BackfillJob(
            project.config_file, folder / commit[:12], commit, options.patterns, options.idle_policy
        )
        for commit in commits
        if not finished.has(commit, *request)
    ]
    sizes = options.jobs, options.timeout_minutes
    cluster: Cluster = (
        Slurm(folder / "jobs", *sizes, dict(slurm)) if executor == "slurm" else Local(*sizes)
    )
    say(f"Measuring {counted(len(jobs), 'commit')}, {len(cluster.slots)} at once ({executor})")
    outcomes = run_jobs(
        jobs, cluster, options.retries, say, lambda job: finished.keep(True, job.commit, *request)
    )
    finished.clear()
    broken = [c for c, own in outcomes.items() if isinstance(own, Measured) and not own.clean]
    return broken, [commit for commit, own in outcomes.items() if isinstance(own, str)]


def run_jobs(
    jobs: list[BackfillJob],
    cluster: Cluster,
    retries: int,
    say: Callable[[str], None],
    on_measured: Callable[[BackfillJob], None],
) -> dict[str, Measured | str]:
    """Return each commit's last outcome. A job that is tried again takes up the finished cases."""
    waiting, free = deque(jobs), deque(cluster.slots)
    running: list[tuple[BackfillJob, str, Any]] = []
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
                outcome = cluster.outcome(submitted)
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
            cluster.cancel(submitted)
    return outcomes


def commits_in(project: AsvProject, revisions: str, changed: bool, steps: int | None) -> list[str]:
    """Newest first. With `changed` only those that change the package, and at most `steps`."""
    try:
        line = project.repository.line(revisions, project.source_paths * changed)
    except GitError:
        raise UserError(f"RANGE is {revisions!r}; expected commits, as in v1.0..main") from None
    if not line:
        raise UserError(f"RANGE {revisions!r} has no commit to measure")
    count = min(steps or len(line), len(line))
    return [line[-1 - round(n * (len(line) - 1) / max(1, count - 1))] for n in range(count)]
