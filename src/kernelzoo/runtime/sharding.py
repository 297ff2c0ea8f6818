"""Ops on DTensors: each rank runs the ordinary op on its own shards.

An op's rule names the axes of its tensors, as `einsum` does, with None for one that a rank needs
whole. Each dimension of the device mesh then splits at most one named axis. An input without that
axis is replicated, and its gradient is a partial sum. An output without it is a partial sum too.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

Axes = Sequence[Hashable]


def is_dtensor(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "placements")


def local(value: Any) -> Any:
    return value.to_local() if is_dtensor(value) else value


def any_dtensor(values: Iterable[object]) -> bool:
    return any(is_dtensor(value) for value in values)


def dtensors() -> Any:
    """Return `torch.distributed.tensor`, which is too slow to import with the package."""
    import torch.distributed.tensor as module

    return module


def rows(tensor: Tensor, whole: int = 1) -> Axes:
    """Name the leading axes by their positions, and leave the last few `whole`."""
    return [axis if axis < tensor.dim() - whole else None for axis in range(tensor.dim())]


class Split:
    """Which axis each dimension of a mesh splits. A plain tensor counts as replicated."""

    def __init__(self, arguments: Sequence[Any], *leaders: tuple[Any, Axes]) -> None:
        """The first of the `leaders` that is already split along a named axis stays so."""
        self.mesh, *others = [value.device_mesh for value in arguments if is_dtensor(value)]
        for other in others:
            if other != self.mesh:
                raise ValueError(f"the DTensors are on {self.mesh} and {other}; expected one mesh")
        self.names: list[Hashable] = [None] * self.mesh.ndim
        for tensor, axes in leaders:
            for dim, placement in enumerate(tensor.placements if is_dtensor(tensor) else ()):
                if self.names[dim] is None and type(placement) is dtensors().Shard:
                    self.names[dim] = axes[placement.dim]

    def without(self, *names: Hashable) -> "Split":
        """Return the split of values that are the same on all ranks that differ in these axes."""
        other = object.__new__(Split)
        other.mesh, other.names = self.mesh, [None if n in names else n for n in self.names]
        return other

    def local(self, tensor: Any, axes: Axes = ()) -> Any:
        """Return this rank's shard of an input, after any exchange that it needs."""
        if tensor is None:
            return None
        api = dtensors()
        if not is_dtensor(tensor):
            if not (tensor.requires_grad or any(name in axes for name in self._split())):
                return tensor
            tensor = api.DTensor.from_local(tensor, self.mesh, run_check=False)
        if tensor.placements != (wanted := self.placements(axes, api.Replicate())):
            tensor = tensor.redistribute(placements=wanted)
        return tensor.to_local(grad_placements=self.placements(axes, api.Partial()))

    def whole(self, local: Tensor, axes: Axes, shape: Sequence[int], reduce: str = "sum") -> Any:
        """Return the DTensor of this `shape` of which `local` is this rank's share."""
        api, strides = dtensors(), [1] * len(shape)
        for axis in range(len(shape) - 1, 0, -1):
            strides[axis - 1] = strides[axis] * max(shape[axis], 1)
        return api.DTensor.from_local(
            local.contiguous(),
            self.mesh,
            self.placements(axes, api.Partial(reduce)),
            run_check=False,
            shape=torch.Size(shape),
            stride=tuple(strides),
        )

    def reduced(self, local: Tensor, axes: Axes, shape: Sequence[int], reduce: str = "sum") -> Any:
        """As `whole`, with the partial results combined."""
        placements = self.placements(axes, dtensors().Replicate())
        return self.whole(local, axes, shape, reduce).redistribute(placements=placements)

    def first(self, name: Hashable, size: int, device: torch.device) -> Tensor:
        """Return, as a tensor, the index at which this rank's run of an axis starts."""
        own: Tensor = self.local(torch.arange(size, device=device), [name])
        return own[:1].sum()

    def placements(self, axes: Axes, otherwise: object) -> tuple[Any, ...]:
        api = dtensors()
        return tuple(
            api.Replicate()
            if name is None
            else (api.Shard(list(axes).index(name)) if name in axes else otherwise)
            for name in self.names
        )

    def _split(self) -> list[Hashable]:
        return [name for name in self.names if name is not None]
