"""What the kernels are compiled for. They take these records as constants.

Triton can put a record's field into a tuple, or pass on a string field, only after the kernel has
assigned it to a `constexpr`.
"""

from dataclasses import dataclass
from typing import ClassVar, Protocol


@dataclass(frozen=True)
class Gemm:
    """A grouped GEMM: each row of x, [rows, k], by its expert's weights, giving [rows, width]."""

    k: int
    width: int
    activation: str
    """Of the up projection, whose weights have 2 * width rows. Empty for the down projection."""
    experts: int
    x_stride: int
    expert_stride: int
    row_stride: int
    k_stride: int
    x_scale_stride: int = 0
    expert_scale_stride: int = 0
    row_scale_stride: int = 0
    k_scale_stride: int = 0
    blocks: bool = False
    """Whether FP8 scales cover 128 of K, and for weights 128 rows."""


@dataclass(frozen=True)
class Streamed:
    """A tile of the plain Triton kernels."""

    rows: int
    weight_rows: int
    """For the up projection, half are of the gate."""
    block_k: int
    stages: int
    warps: int = 4
    early: bool = False
    """Whether a down projection asks L2 for two lines of each of its rows before it waits."""
    spare: ClassVar[int] = 0


class Tile(Protocol):
    """`Streamed`, or a tile of an architecture's own kernels."""

    @property
    def rows(self) -> int: ...

    @property
    def weight_rows(self) -> int: ...
