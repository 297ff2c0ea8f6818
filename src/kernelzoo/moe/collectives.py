"""The collectives of expert parallelism, on any backend and for any dtype."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Ranks:
    group: Any
    size: int
    own: int
    wire: torch.device
    """Where tensors must be to travel: on the GPU for NCCL, and otherwise on the CPU."""

    @classmethod
    def of(cls, group: Any, device: torch.device | None) -> "Ranks":
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "expert parallelism needs a process group; call "
                "torch.distributed.init_process_group first, or use Local or LocalBatched"
            )
        if (own := dist.get_rank(group)) < 0:
            raise ValueError("this process is not in group; expected only its ranks to call")
        backends, wire = dist.get_backend_config(group), torch.device("cpu")
        on_gpu = device is not None and device.type == "cuda"
        if "cuda:nccl" in backends and (on_gpu or "cpu:" not in backends):
            wire = (
                device if device and on_gpu else torch.device("cuda", torch.cuda.current_device())
            )
        return cls(group, dist.get_world_size(group), own, wire)

    def gather(self, tensor: Tensor, what: str) -> Tensor:
        """Return every rank's tensor, stacked."""
        own = tensor.to(self.wire)
        each = [torch.empty_like(own) for _ in range(self.size)]
        self._run(what, dist.all_gather, each, own)
        return torch.stack(each).to(tensor.device)

    def exchange(self, rows: Tensor, sent: list[int], received: list[int], what: str) -> Tensor:
        """Send each rank its run of rows, and return the runs that come. They travel as bytes."""
        outgoing = rows.to(self.wire).contiguous().view(-1).view(torch.uint8)
        incoming = rows.new_empty((sum(received), rows.shape[1]), device=self.wire)
        row_bytes = rows.shape[1] * rows.element_size()
        sizes = [[count * row_bytes for count in counts] for counts in (received, sent)]
        self._run(
            what, dist.all_to_all_single, incoming.view(-1).view(torch.uint8), outgoing, *sizes
        )
        return incoming.to(rows.device)

    def _run(self, what: str, collective: Callable[..., object], *arguments: object) -> None:
        try:
            collective(*arguments, group=self.group)
        except RuntimeError as error:
            raise RuntimeError(
                f"rank {self.own} of {self.size} could not exchange {what}; another rank may have "
                f"died, or not made the call within the group's timeout: {error}"
            ) from error
