"""What this card can do at best, measured with the same timer as the cases."""

from functools import cache

import torch

from ..case import Case, Draw
from ..workload import Workload
from .rotating_buffers import RotatingBuffers, copies_for
from .timers import steady_device_time

_COPY_BYTES = 512 << 20
_MATRIX_SIZE = 8192


def floor_seconds(case: Case | Workload, device: torch.device) -> float:
    moving = case.bytes_moved / copy_bytes_per_second(device)
    return max(moving, case.flops / flops_per_second(device, case.flops_dtype) if case.flops else 0)


@cache
def copy_bytes_per_second(device: torch.device) -> float:
    """Count bytes read plus bytes written, by the faster of a memcpy and an elementwise kernel."""
    source = Draw(device).normal(_COPY_BYTES // 4, dtype=torch.float32)
    buffers = RotatingBuffers([source], copies_for(2 * _COPY_BYTES, device))
    copies = (lambda x: (x.clone(),), lambda x: (x.neg(),))
    return 2 * _COPY_BYTES / min(steady_device_time(copy, buffers) for copy in copies)


@cache
def flops_per_second(device: torch.device, dtype: torch.dtype) -> float:
    draw = Draw(device)
    buffers = RotatingBuffers(
        [draw.normal(_MATRIX_SIZE, _MATRIX_SIZE, dtype=dtype) for _ in range(2)], 1
    )
    one = torch.ones((), device=device)

    def multiply(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor]:
        if dtype.itemsize == 1:
            return (torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16),)
        return (a @ b.T,)

    return 2 * _MATRIX_SIZE**3 / steady_device_time(multiply, buffers)
