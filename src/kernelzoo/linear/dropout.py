"""Dropout masks that are never stored. An element's bit is a hash of its row's and column's keys.

The keys come from torch's generator, so seeds, checkpointing and CUDA graphs treat them as they do
torch's own dropout. They are `masks` lines of `mask_width` column keys, and then for each row one
key for each mask.
"""

import torch
from torch import Tensor

from .records import Adapter, Group

MULTIPLIERS = 0x7FEB352D, 0x46CA68B5
"""Odd, with well-mixed bits."""


def draw_keys(masks: int, mask_width: int, rows: int, device: torch.device) -> Tensor:
    size = (masks * (mask_width + rows),)
    return torch.randint(-(2**31), 2**31 - 1, size, dtype=torch.int32, device=device)


def threshold(adapter: Adapter) -> int | None:
    """Hashes below it are dropped."""
    return int(adapter.dropout * 2**32) - 2**31 if adapter.dropout else None


def dropped(values: Tensor, group: Group, adapter: Adapter, keys: Tensor | None = None) -> Tensor:
    if keys is None or (least := threshold(adapter)) is None:
        return values
    columns = keys[adapter.mask * group.mask_width :][: group.in_features]
    rows = keys[group.masks * group.mask_width + adapter.mask :: group.masks]
    mixed = (rows[:, None] ^ columns) * MULTIPLIERS[0]
    return values.where((mixed ^ (mixed >> 15 & 0x1FFFF)) * MULTIPLIERS[1] >= least, 0)
