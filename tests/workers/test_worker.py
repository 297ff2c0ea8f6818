"""Both launchers give a worker that behaves the same."""

import os
import subprocess
import sys
from collections import deque
from pathlib import Path

import pytest

from kernelzoo_bench.workers.launchers import forked, new_python
from kernelzoo_bench.workers.pool import running, share_out
from kernelzoo_bench.workers.worker import Job, StartError, Worker, WorkerError

from ..toys import is_running, wait_until

ROLE = f"{__package__}.roles:Toy"
ROOT = Path(__file__).parents[2]


@pytest.fixture(params=["new_python", "forked"])
def launcher(request):
    if request.param == "forked":
        return forked
    return new_python(environ=os.environ | {"PYTHONPATH": str(ROOT)})


@pytest.mark.parametrize(
    ("how", "reason"),
    [("raise", "KeyError: 'planted'"), ("hang", "no result within 1 s"), ("crash", "signal 9")],
)
def test_a_failed_job_costs_only_itself(launcher, how, reason):
    with running([Worker(launcher, ROLE)]) as (worker,):
        first = worker.call(Job("pid"))
        assert (worker.call(Job("pid")), worker.new_output()) == (first, "chatter\n" * 2)
        with pytest.raises(WorkerError, match=reason) as raised:
            worker.call(Job("fail", (how,), 1 if how == "hang" else 60))
        assert (worker.progress, raised.type) == (how, WorkerError)
        assert raised.value.output.startswith(f"about to {how}")
        assert worker.call(Job("pid")) != first


def test_a_role_can_ask_for_a_new_process(launcher):
    with running([Worker(launcher, ROLE)]) as (worker,):
        assert worker.call(Job("last")) != worker.call(Job("pid"))


def test_a_role_that_cannot_be_built_says_why(launcher):
    with pytest.raises(StartError, match="could not start measuring: ValueError: no start"):
        Worker(launcher, ROLE, False).call(Job("pid"))


def test_the_start_does_not_count_against_a_jobs_timeout(launcher):
    with running([Worker(launcher, ROLE, True, 3)]) as (worker,):
        assert worker.call(Job("pid", (), 2)) > 0


def test_stopping_ends_what_the_worker_started(launcher):
    with running([Worker(launcher, ROLE)], gently=True) as (worker,):
        pids = worker.call(Job("pid")), worker.call(Job("start_child"))
    wait_until(lambda: not any(map(is_running, pids)), seconds=20)


def test_a_pool_does_each_job_once_and_takes_new_ones(launcher):
    queue, finished = deque(Job("pid", (n,)) for n in range(5)), []
    with running([Worker(launcher, ROLE) for _ in range(2)]) as workers:
        for done in share_out(dict.fromkeys(workers, queue)):
            finished.append(done)
            if done.job.arguments == (4,):
                queue.append(Job("pid", (5,)))
    assert sorted(done.job.arguments[0] for done in finished) == [*range(6)]
    assert len({done.answer for done in finished}) == 2


OWNER = f"""
import sys, time
from kernelzoo_bench.workers import launchers
from kernelzoo_bench.workers.worker import Job, Worker
launchers.start_fork_server([])
worker = Worker(launchers.forked if sys.argv[1] == "forked" else launchers.new_python(), "{ROLE}")
pid = worker.call(Job("pid"))
worker.ask(Job("fail", ("hang",)))
print(pid, flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize("how", ["new_python", "forked"])
def test_a_busy_worker_dies_with_its_owner(how):
    environ = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", OWNER, how]
    with subprocess.Popen(command, env=environ, stdout=subprocess.PIPE) as owner:
        try:
            pid = int(owner.stdout.readline())
        finally:
            owner.kill()
    wait_until(lambda: not is_running(pid), seconds=20)
