"""Groups of real processes. On one GPU, a lone rank uses NCCL and several share it over gloo."""

import traceback

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

from kernelzoo_bench.workers.ranks import run_ranks

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COUNTS = [1, 2] if DEVICE == "cuda" else [2, pytest.param(4, marks=pytest.mark.thorough)]


def check_on_ranks(count, checks, *arguments):
    """Starting a group takes seconds, so one group makes many checks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)
        run_ranks(count, _check_all, checks, arguments)


def _check_all(checks, arguments):
    mesh = init_device_mesh(DEVICE, (torch.distributed.get_world_size(),))
    for check in checks:
        try:
            check(mesh, *arguments)
        except Exception as error:
            traceback.print_exc()
            raise AssertionError(
                f"{check.__name__} failed: {' '.join(str(error).split())}"
            ) from None
