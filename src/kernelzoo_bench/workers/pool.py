"""Several workers at once. An answer here is a job's result, or else its `WorkerError`."""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from .worker import Job, Worker, WorkerError, first_to_answer, stop_all


@dataclass(frozen=True)
class Done:
    worker: Worker
    job: Job
    answer: Any
    seconds: float


@contextmanager
def running(workers: Sequence[Worker], gently: bool = False) -> Iterator[Sequence[Worker]]:
    """Stop the workers afterwards. After an error they are killed, whatever `gently` says."""
    try:
        yield workers
        stop_all(workers, gently)
    finally:
        stop_all(workers)


def ask_all(workers: Sequence[Worker], job: Job) -> list[Any]:
    """Give every worker the same job, and return their answers."""
    for worker in workers:
        worker.ask(job)
    return [_answer(worker) for worker in workers]


def share_out(queues: Mapping[Worker, deque[Job]]) -> Iterator[Done]:
    """Keep each worker busy from its queue, and yield the jobs as they finish.

    Workers may share a queue, and the caller may add to it meanwhile.
    """
    busy: dict[Worker, tuple[Job, float]] = {}
    while True:
        for worker, queue in queues.items():
            if queue and worker not in busy:
                busy[worker] = queue.popleft(), time.monotonic()
                worker.ask(busy[worker][0])
        if not busy:
            return
        job, started = busy.pop(worker := first_to_answer(list(busy)))
        yield Done(worker, job, _answer(worker), time.monotonic() - started)


def _answer(worker: Worker) -> Any:
    try:
        return worker.answer()
    except WorkerError as error:
        return error
