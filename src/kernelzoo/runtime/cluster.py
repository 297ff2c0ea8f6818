"""Launching programs in clusters, which `runtime.exchange` lets add up their tiles (sm_90)."""

from collections.abc import Sequence
from typing import Any

import torch

from .device import Device
from .launcher import Launch
from .triton_internals import form_clusters


class ClusterLaunch(Launch):
    """Runs CLUSTER programs, with consecutive ids, for each point of the grid.

    The GPU starts a cluster's programs together, so they can wait for each other without deadlock.
    Each gets `inbox_bytes` at the end of its shared memory, which Triton leaves alone.
    """

    def __init__(
        self, kernel: Any, grid: tuple[int], device: Device, inbox_bytes: int, **arguments: Any
    ) -> None:
        super().__init__(kernel, grid, device, **arguments)
        self._cluster = (arguments["CLUSTER"], inbox_bytes)

    def _launch_publicly(self, leading: Sequence[object], aligned: bool) -> None:
        with torch.cuda.device(self._index):
            compiled = self._kernel.warmup(
                *leading, *self._others, grid=self._grid, **self._options
            )
        form_clusters(compiled, *self._cluster)
        super()._launch_publicly(leading, aligned)
