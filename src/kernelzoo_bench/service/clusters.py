"""Where a back-fill's jobs run: on this machine's GPUs, or on Slurm through submitit."""

import getpass
import math
import os
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import submitit
from submitit.core.utils import FailedJobError, UncompletedJobError

from ..measure.host import visible_gpus
from ..schema.errors import UserError
from ..workers.launchers import new_python
from ..workers.worker import Job, Worker, WorkerError, stop_all
from .job import BackfillJob
from .measurer import Measured

_SLURM_JOBS = 32
_SQUEUE_SECONDS = 5
# A shared file system can show a job's result some time after Slurm has let the job go.
_RESULT_SECONDS = 20
_SLURM_DEFAULTS = {"gpus-per-node": "1", "cpus-per-task": "4"}


class ClusterError(UserError):
    pass


class Cluster(Protocol):
    slots: list[str]
    """One for each job that may run at once."""

    def submit(self, job: BackfillJob, slot: str) -> Any: ...

    def has_ended(self, submitted: Any) -> bool: ...

    def outcome(self, submitted: Any) -> Measured | str:
        """Of a job that has ended: what it measured, or why nothing."""

    def cancel(self, submitted: Any) -> None: ...


class Local:
    """Each job is a worker with one of this machine's GPUs."""

    def __init__(self, jobs: int | None, timeout_minutes: int) -> None:
        gpus = [f"GPU-{uuid}" for _, uuid in visible_gpus()]
        if gpus and jobs and jobs > len(gpus):
            raise ClusterError(f"--jobs is {jobs}, but each needs a GPU and there are {len(gpus)}")
        self.slots = gpus[:jobs] or [""] * (jobs or 1)
        self._timeout_seconds = 60 * timeout_minutes

    def submit(self, job: BackfillJob, slot: str) -> Worker:
        launcher = new_python(environ=os.environ | {"CUDA_VISIBLE_DEVICES": slot})
        worker = Worker(launcher, f"{job.__module__}:BackfillJob", *vars(job).values())
        worker.ask(Job("__call__", (), self._timeout_seconds))
        return worker

    def has_ended(self, submitted: Worker) -> bool:
        return submitted.has_answer()

    def outcome(self, submitted: Worker) -> Measured | str:
        try:
            outcome: Measured | str = submitted.answer()
        except WorkerError as error:
            outcome = f"its job ended without a result: {error.reason}"
        self.cancel(submitted)
        return outcome

    def cancel(self, submitted: Worker) -> None:
        stop_all([submitted])


class Slurm:
    def __init__(
        self, folder: Path, jobs: int | None, timeout_minutes: int, options: Mapping[str, str]
    ) -> None:
        """`options` are sbatch's. An empty value drops one of the defaults."""
        self.slots = [""] * (jobs or _SLURM_JOBS)
        own_gpus = (
            {"gpus-per-node": ""} if options.keys() & {"gres", "gpus", "gpus-per-task"} else {}
        )
        wanted = {**_SLURM_DEFAULTS, **own_gpus, **options}
        try:
            self._executor = submitit.SlurmExecutor(folder)
        except RuntimeError:
            raise ClusterError("Slurm's srun is not on the PATH") from None
        self._executor.update_parameters(
            job_name=wanted.pop("job-name", "kernelzoo"),
            time=timeout_minutes,
            stderr_to_stdout=True,
            additional_parameters={name: value for name, value in wanted.items() if value},
        )
        self._last_listed: dict[str, float] = {}
        self._asked = -math.inf

    def submit(self, job: BackfillJob, slot: str) -> Any:
        try:
            submitted = self._executor.submit(job)
        except FailedJobError as error:
            raise ClusterError(f"Slurm refused a job: {str(error).strip()}") from None
        self._last_listed[submitted.job_id] = time.monotonic()
        return submitted

    def has_ended(self, submitted: Any) -> bool:
        """submitit asks sacct, and would wait for ever for a killed job where there is none."""
        if submitted.paths.result_pickle.exists():
            return True
        if (now := time.monotonic()) > self._asked + _SQUEUE_SECONDS:
            command = ["squeue", "--noheader", "--format=%i", f"--user={getpass.getuser()}"]
            done = subprocess.run(command, capture_output=True, text=True)
            listed = list(self._last_listed) if done.returncode else done.stdout.split()
            self._last_listed |= dict.fromkeys(listed, now)
            self._asked = now
        return self._asked > self._last_listed[submitted.job_id] + _RESULT_SECONDS

    def outcome(self, submitted: Any) -> Measured | str:
        see = f"(see {submitted.paths.stdout})"
        if not submitted.paths.result_pickle.exists():
            return f"its job ended without a result {see}"
        try:
            outcome: Measured | str = submitted.result()
        except UncompletedJobError:
            return f"its job raised an error or ran out of time {see}"
        return outcome

    def cancel(self, submitted: Any) -> None:
        submitted.cancel(check=False)
