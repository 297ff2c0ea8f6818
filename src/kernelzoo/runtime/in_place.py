"""What an op owes its caller and autograd before it overwrites an argument."""

from collections.abc import Callable, Container
from itertools import combinations
from typing import TypeVar

import torch
from torch import Tensor

from . import layout
from .dispatch import mark_written

Result = TypeVar("Result")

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
    run: Callable[..., Result],
    *,
    written: dict[str, Tensor],
    read: dict[str, Tensor],
    may_coincide: Container[tuple[str, str]] = (),
) -> Callable[..., Result]:
    """Wrap a plan that takes the `written` tensors, then the `read` ones, and then anything else.

    The wrapper refuses tensors that overlap, and tells autograd what was overwritten. The pairs
    of a written and a read tensor that `may_coincide` may also be the very same elements.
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
    forms = [(t.shape, t.stride(), t.dtype) for t in examples.values()]
    pairs = [
        (i, j, spans[i], -spans[j])
        for i, j in combinations(range(len(spans)), 2)
        if i < count and spans[i] and spans[j]
    ]
    twins = {
        (i, j)
        for i, j, *_ in pairs
        if (names[i], names[j]) in may_coincide and forms[i] == forms[j]
    }

    def guarded(*tensors: Tensor) -> Result:
        starts = [*map(_address, tensors[: len(names)])]
        for i, j, above, below in pairs:
            near = below < starts[j] - starts[i] < above
            if not near or (starts[i] == starts[j] and (i, j) in twins):
                continue
            if layout.share_memory(tensors[i], tensors[j]):
                raise ValueError(
                    f"{names[j]} shares memory with {names[i]}, which is overwritten; "
                    "expected separate tensors (clone one first)"
                )
        result = run(*tensors)
        mark_written(tensors[:count])
        return result

    return guarded
