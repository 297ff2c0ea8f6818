"""What rotary position embedding computes."""

import torch
from torch import Tensor


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotated(heads: Tensor) -> Tensor:
        width = cos.shape[-1]
        if width < heads.shape[-1]:
            return torch.cat([rotated(heads[..., :width]), heads[..., width:]], -1)
        low, high = heads.tensor_split(2, -1)
        return heads * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]

    return rotated(q), rotated(k)
