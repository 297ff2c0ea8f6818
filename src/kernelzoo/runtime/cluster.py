"""Launch CTAs in thread block clusters, with extra shared memory (sm_90 and later)."""

from collections.abc import Sequence
from typing import Any

import torch

from .device import Device
from .launcher import Launch
from .triton_internals import form_clusters


class ClusterLaunch(Launch):
    """Runs `size` CTAs, with consecutive ids, for each point of the grid.

    The GPU starts a cluster's CTAs together, so they can wait for each other without deadlock.
    Each gets `extra_bytes` at the end of its shared memory, which Triton leaves alone.
    """

    def __init__(
        self,
        kernel: Any,
        grid: tuple[int],
        device: Device,
        size: int,
        extra_bytes: int,
        **arguments: Any,
    ) -> None:
        super().__init__(kernel, grid, device, **arguments)
        self._cluster = (size, extra_bytes)

    def _launch_publicly(self, leading: Sequence[object], aligned: bool) -> None:
        with torch.cuda.device(self._index):
            compiled = self._kernel.warmup(
                *leading, *self._others, grid=self._grid, **self._options
            )
        self._adapt(compiled)
        super()._launch_publicly(leading, aligned)

    def _adapt(self, compiled: Any) -> None:
        form_clusters(compiled, *self._cluster)
