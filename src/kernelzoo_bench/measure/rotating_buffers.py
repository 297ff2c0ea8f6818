"""Rotating buffers: copies of a case's inputs, so that no timed call finds its data in L2."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

_MOST_COPIES = 256
# Enough that a graph's own start, a few microseconds, is under 1% of its replay.
_GPU_TRAFFIC_BYTES = 2 << 30
_CPU_TRAFFIC_BYTES = 4 << 20
# torch's allocator aligns every tensor to this, and kernels are faster for it.
_ALIGNMENT_BYTES = 512


def copies_for(bytes_moved: int, device: torch.device) -> int:
    traffic = _CPU_TRAFFIC_BYTES
    if device.type == "cuda":
        # Every implementation keeps its own outputs, so leave room for several times as much.
        memory = torch.cuda.get_device_properties(device).total_memory
        traffic = min(_GPU_TRAFFIC_BYTES, memory // 24)
    return max(1, min(_MOST_COPIES, -(-traffic // max(bytes_moved, 1))))


class RotatingBuffers:
    def __init__(self, inputs: Sequence[Any], count: int, calls: int = 0) -> None:
        """With more `calls` than copies, the sets go round them again."""
        self._stores: list[tuple[Tensor, Tensor]] = []
        columns = [self._copies(value, count) for value in inputs]
        copies: list[tuple[Any, ...]] = list(zip(*columns, strict=True))
        self.sets = list(islice(cycle(copies), max(count, calls)))
        self.restore()

    def restore(self) -> None:
        """Undo whatever in-place calls did, so that values never drift towards overflow."""
        for store, original in self._stores:
            store.copy_(original)

    def stop_restoring(self) -> None:
        """For calls that are known to leave their inputs alone."""
        self._stores.clear()

    def _copies(self, value: Any, count: int) -> list[Any]:
        if not isinstance(value, Tensor) or value.numel() == 0:
            return [value] * count
        shape, strides = value.shape, value.stride()
        span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        unit = _ALIGNMENT_BYTES // value.element_size()
        store = value.new_empty((count, -(-span // unit) * unit))[:, :span]
        self._stores.append((store, value.detach().as_strided((span,), (1,))))
        return [
            row.as_strided(shape, strides).detach().requires_grad_(value.requires_grad)
            for row in store
        ]
