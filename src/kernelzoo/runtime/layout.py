"""Where a tensor's elements lie in memory, and copies that kernels can walk."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np
import torch

Result = TypeVar("Result")


def row_count(tensor: torch.Tensor) -> int:
    return math.prod(tensor.shape[:-1])


def row_stride(tensor: torch.Tensor) -> int | None:
    """Return the step between rows, if a kernel can walk `tensor` as evenly spaced dense rows."""
    *sizes, width = tensor.shape
    *strides, column_stride = tensor.stride()
    if width > 1 and column_stride != 1:
        return None
    axes = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size > 1]
    for (_, outer), (size, inner) in zip(axes, axes[1:], strict=False):
        if outer != size * inner:
            return None
    return axes[-1][1] if axes else width


def dense_row_stride(tensor: torch.Tensor | None) -> int:
    """Return the row stride that a kernel sees, after any copy by `with_dense_rows`."""
    if tensor is None:
        return 0
    stride = row_stride(tensor)
    return tensor.shape[-1] if stride is None else stride


def with_dense_rows(
    run: Callable[..., Result], *examples: torch.Tensor | None, written: int = 0
) -> Callable[..., Result]:
    """Give `run` copies of the tensors that kernels cannot walk; copy the first `written` back."""
    copied = [i for i, t in enumerate(examples) if t is not None and row_stride(t) is None]
    if not copied:
        return run

    def run_on_copies(*tensors: torch.Tensor) -> Result:
        dense = [t.contiguous() if i in copied else t for i, t in enumerate(tensors)]
        result = run(*dense)
        for i in copied:
            if i < written:
                tensors[i].copy_(dense[i])
        return result

    return run_on_copies


def allocator(like: torch.Tensor, dtype: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return the cheapest way to allocate a dense output shaped like its argument."""
    if like.is_contiguous() and like.dtype == dtype:
        return torch.empty_like
    return partial(torch.empty_like, dtype=dtype, memory_format=torch.contiguous_format)


def alignment(*steps: int) -> int:
    """Return the largest power of two, up to 16 elements, that divides every step."""
    return math.gcd(16, *steps)


def aligned(*tensors: torch.Tensor) -> bool:
    """Whether each starts on a multiple of 16 bytes."""
    return math.gcd(16, *map(torch.Tensor.data_ptr, tensors)) == 16


def dense_and_aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Return it, or a copy if it is not both contiguous and `aligned`."""
    if tensor.is_contiguous() and aligned(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def span_bytes(tensor: torch.Tensor) -> int:
    """Return the distance from a tensor's first byte to just past its last."""
    if tensor.numel() == 0:
        return 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether two elements may share an address, as after `expand` or `unfold`."""
    if tensor.numel() == 0:
        return False
    reach = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            if step < reach:
                return True
            reach += (size - 1) * step
    return False


def dense_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors of one shape have no gaps, and each element at the same place."""
    steps = zip(first.shape, first.stride(), second.stride(), strict=True)
    dense = span_bytes(first) == first.nbytes and not overlaps_itself(first)
    return first.numel() == 0 or (dense and all(size == 1 or a == b for size, a, b in steps))


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether any byte belongs to both. Column slices of one buffer interleave but share none."""
    return np.shares_memory(np.asarray(_Addresses(first)), np.asarray(_Addresses(second)))


class _Addresses:
    """Shows NumPy's exact overlap solver a tensor's addresses, which it never dereferences."""

    def __init__(self, tensor: torch.Tensor) -> None:
        size = tensor.element_size()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), True),
            "shape": tuple(tensor.shape),
            "strides": tuple(step * size for step in tensor.stride()),
            "typestr": f"|V{size}",
        }
