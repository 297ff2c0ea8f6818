"""What a case needs of the card."""

import torch

from kernelzoo_bench.case import Unavailable


def require_fp8() -> None:
    if torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9):
        raise Unavailable("this GPU has no FP8 tensor cores")
