"""Rotary embedding in plain PyTorch, for CPU tensors."""

import torch
from torch import Tensor


def rotate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_out: Tensor, k_out: Tensor, *, backward: bool
) -> None:
    cos_low, cos_high = cos[:, None].float().tensor_split(2, -1)
    sin_low, sin_high = sin[:, None].float().tensor_split(2, -1)
    if backward:
        sin_low, sin_high = -sin_high, -sin_low
    width = cos.shape[-1]
    for heads, out in ((q, q_out), (k, k_out)):
        low, high, rest = heads.detach().float().tensor_split([width // 2, width], -1)
        rotated = low * cos_low - high * sin_low, high * cos_high + low * sin_high
        out.copy_(torch.cat([*rotated, rest], -1))
