"""One run or check at a time in a project, since they would share its environment and its GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout


@contextmanager
def run_lock(env_dir: Path, say: Callable[[str], None]) -> Iterator[None]:
    env_dir.mkdir(parents=True, exist_ok=True)
    lock = FileLock(env_dir / "run.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say("Waiting for another asv run in this project to finish")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
