"""Groups of real processes. On one GPU, a lone rank uses NCCL and several share it over gloo."""

import faulthandler
import traceback
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from kernelzoo_bench.workers.ranks import run_ranks

FUNCTIONAL = torch.ops._c10d_functional
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COUNTS = [1, 2] if DEVICE == "cuda" else [2, pytest.param(4, marks=pytest.mark.thorough)]


def check_on_ranks(count, checks, *arguments):
    """Starting a group takes seconds, so one group makes many checks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)
        run_ranks(count, _check_all, checks, arguments)


def _through_the_host(op, tensor, *arguments):
    return FUNCTIONAL.wait_tensor(op(tensor.cpu(), *arguments)).to(tensor.device)


def _all_to_all(tensor, gather_dim, shard_dim, name):
    size, rank = dist.get_world_size(), dist.get_rank()
    parts = FUNCTIONAL.all_gather_into_tensor(tensor.contiguous(), size, name).chunk(size)
    return torch.cat(parts, gather_dim).chunk(size, shard_dim)[rank].contiguous()


def _let_ranks_share_a_gpu():
    """DTensor's collectives crash in gloo on CUDA tensors, so their data goes through the host."""
    for name in ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor"):
        kernel = partial(_through_the_host, getattr(FUNCTIONAL, name))
        torch.library.impl(f"_c10d_functional::{name}", "cuda", kernel)
    torch.library.impl("_dtensor::shard_dim_alltoall", "cuda", _all_to_all)


def _check_all(checks, arguments):
    faulthandler.enable()
    if DEVICE == "cuda" and dist.get_backend() == "gloo":
        _let_ranks_share_a_gpu()
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    for check in checks:
        try:
            check(mesh, *arguments)
        except Exception as error:
            traceback.print_exc()
            raise AssertionError(
                f"{check.__name__} failed: {' '.join(str(error).split())}"
            ) from None
