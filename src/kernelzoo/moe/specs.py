"""What the kernels are compiled for. They take these records as constants.

Triton can put a record's field into a tuple, or pass on a string field, only after the kernel has
assigned it to a `constexpr`.
"""

from dataclasses import dataclass
from typing import ClassVar, Protocol

from ..runtime.sizes import ceil_div


@dataclass(frozen=True)
class Gemm:
    """A grouped GEMM: each row of x, [rows, k], by its expert's weights, giving [rows, width]."""

    k: int
    width: int
    activation: str
    """What the epilogue applies or differentiates. Empty for the down projection."""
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
    limit: float | None = None
    interleaved: bool = False
    backward: bool = False
    """Whether the product is the hidden values' gradient."""

    @property
    def weight_count(self) -> int:
        """How many rows an expert's weights have: the up projection has two for each column."""
        return self.width * (2 if self.activation and not self.backward else 1)

    @property
    def stacked(self) -> bool:
        """Whether all gate rows come first, and then all up rows."""
        return self.weight_count > self.width and not self.interleaved

    @property
    def transposed(self) -> bool:
        """Whether the weights lie in memory as [k, rows]."""
        return self.row_stride == 1 and self.k_stride != 1


@dataclass(frozen=True)
class WeightGemm:
    """For each expert, the sum over its rows of a token's values times the row's own."""

    gathered: int
    """How many values a token has."""
    gathered_stride: int
    dense: int
    """How many a row has."""
    experts: int
    transposed: bool
    """Whether an expert's result lies in memory as [dense, gathered], and not the other way."""
    counter: int
    """Which of the bounds' counters is its own."""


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


@dataclass(frozen=True)
class WeightTile:
    """A tile of a `WeightGemm`."""

    gathered: int
    dense: int
    block_k: int
    stages: int
    warps: int = 4

    def count(self, gemm: WeightGemm) -> int:
        across = ceil_div(gemm.gathered, self.gathered) * ceil_div(gemm.dense, self.dense)
        return gemm.experts * across


class Tile(Protocol):
    """`Streamed`, or a tile of an architecture's own kernels."""

    @property
    def rows(self) -> int: ...

    @property
    def weight_rows(self) -> int: ...
