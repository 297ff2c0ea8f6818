"""Run a function in each process of a new `torch.distributed` group on this machine."""

import os
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException, start_processes

from .tether import die_with

# Room for one rank to compile its kernels while the others wait.
_TIMEOUT = timedelta(minutes=5)
_GRACE_SECONDS = 3


class RankError(RuntimeError):
    """A rank failed or died, and the others have been ended."""


def run_ranks(count: int, function: Callable[..., object], *arguments: Any) -> None:
    """The group uses NCCL where each rank has a GPU. Otherwise it uses gloo, and ranks share."""
    with tempfile.TemporaryDirectory() as folder:
        settings = (count, Path(folder), os.getpid(), function, arguments)
        group = start_processes(_rank, settings, count, join=False)
        assert group
        try:
            while not group.join(grace_period=_GRACE_SECONDS):
                pass
        except ProcessException as error:
            # A traceback ends with its cause. A death by a signal has just the one line.
            cause = str(error).strip().splitlines()[-1]
            raise RankError(f"rank {error.error_index} of {count} failed: {cause}") from error
        finally:
            for process in group.processes:
                process.kill()


def _rank(
    rank: int,
    count: int,
    folder: Path,
    parent: int,
    function: Callable[..., object],
    arguments: tuple[Any, ...],
) -> None:
    die_with(parent)
    for backend in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{backend}_SOCKET_IFNAME", "lo")
    torch.set_num_threads(max(1, torch.get_num_threads() // count))
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(rank % gpus)
    backend = "nccl" if gpus >= count else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", _TIMEOUT, count, rank)
    function(*arguments)
    dist.destroy_process_group()


def on_any_rank(condition: bool, device: torch.device) -> bool:
    """Give every rank the same answer, so that they make the same number of calls."""
    if not dist.is_initialized():
        return condition
    count = torch.tensor(int(condition), device=device)
    dist.all_reduce(count)
    return bool(count)
