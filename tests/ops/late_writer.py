"""The worst kernel to follow under dependent launch: it signals at once, and writes late."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, globaltimer


@triton.jit
def _copy_late(source_ptr, target_ptr, size, SIGNAL: tl.constexpr):
    if SIGNAL:
        gdc_launch_dependents()
    start = globaltimer()
    while globaltimer() - start < 50_000:
        pass
    for first in range(tl.program_id(0) * 4096, size, tl.num_programs(0) * 4096):
        index = first + tl.arange(0, 4096)
        tl.store(target_ptr + index, tl.load(source_ptr + index, index < size), index < size)


def copy_late(source, target):
    hopper = torch.cuda.get_device_capability() >= (9, 0)
    _copy_late[(8,)](source.view(torch.uint8), target.view(torch.uint8), source.nbytes, hopper)
