"""What an op owes its caller and autograd before it overwrites an argument."""

from collections.abc import Callable
from itertools import combinations

import torch
from torch import Tensor

from . import layout
from .dispatch import mark_written

_address = Tensor.data_ptr


def reject_grad(instead: str, **written: Tensor) -> None:
    """Refuse to overwrite a tensor whose gradient is being recorded."""
    for name, tensor in written.items():
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires grad, but this op overwrites it and has no backward; "
                f"use {instead}, or call it under torch.no_grad()"
            )


def guard_writes(
    run: Callable[..., None], *, written: dict[str, Tensor], read: dict[str, Tensor]
) -> Callable[..., None]:
    """Wrap a plan that takes the `written` tensors and then the `read` ones.

    The wrapper refuses tensors that overlap, and tells autograd what was overwritten.
    """
    for name, tensor in written.items():
        if layout.overlaps_itself(tensor):
            raise ValueError(
                f"{name} has shape {list(tensor.shape)} and strides {list(tensor.stride())}, so "
                "its elements overlap; expected a tensor that can be overwritten (clone it first)"
            )
    examples = written | read
    names, count = list(examples), len(written)
    spans = [0 if t.is_meta else layout.span_bytes(t) for t in examples.values()]
    pairs = [
        (i, j, spans[i], -spans[j])
        for i, j in combinations(range(len(spans)), 2)
        if i < count and spans[i] and spans[j]
    ]

    def guarded(*tensors: Tensor) -> None:
        starts = [*map(_address, tensors)]
        for i, j, above, below in pairs:
            near = below < starts[j] - starts[i] < above
            if near and layout.share_memory(tensors[i], tensors[j]):
                raise ValueError(
                    f"{names[j]} shares memory with {names[i]}, which is overwritten; "
                    "expected separate tensors (clone one first)"
                )
        run(*tensors)
        mark_written(tensors[:count])

    return guarded
