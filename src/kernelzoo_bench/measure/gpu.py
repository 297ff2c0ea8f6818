"""The facts about a GPU that decide what a package compiles for it."""

from dataclasses import dataclass
from typing import Any, Self

import torch


@dataclass(frozen=True)
class Gpu:
    """The defaults are an H100's."""

    capability: int = 90
    multiprocessors: int = 132
    shared_bytes: int = 227 << 10
    l2_bytes: int = 50 << 20
    memory_bytes: int = 80 << 30

    @classmethod
    def current(cls) -> Self:
        properties: Any = torch.cuda.get_device_properties()
        return cls(
            10 * properties.major + properties.minor,
            properties.multi_processor_count,
            properties.shared_memory_per_block_optin,
            properties.L2_cache_size,
            properties.total_memory,
        )
