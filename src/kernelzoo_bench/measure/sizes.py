"""How much work a case is, by what it declares."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..case import Case

# About what an H200 does in 20 µs. Longer calls gain little from overlapping the kernel before.
SMALL_BYTES, SMALL_FLOPS = 96 << 20, 2e10


def input_bytes(inputs: Sequence[Any]) -> int:
    return sum(value.nbytes for value in inputs if isinstance(value, Tensor))


def traffic(case: Case, inputs: Sequence[Any]) -> int:
    """A case that does not say is taken to read each input once."""
    return case.bytes_moved or input_bytes(inputs)


def is_small(case: Case, inputs: Sequence[Any]) -> bool:
    """By its size and not by its time, so that every run of a case has the same metrics."""
    return traffic(case, inputs) <= SMALL_BYTES and case.flops <= SMALL_FLOPS
