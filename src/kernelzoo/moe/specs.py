"""What the kernels are compiled for. They take these records as constants."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Product:
    """Each row of x, [rows, depth], by its expert's weights, giving [rows, width]."""

    depth: int
    width: int
    activation: str
    """Of the up projection, whose weights have 2 * width rows. Empty for the down projection."""
    experts: int
    x_stride: int
    expert_stride: int
    row_stride: int
    depth_stride: int
    x_scale_stride: int = 0
    expert_scale_stride: int = 0
    row_scale_stride: int = 0
    depth_scale_stride: int = 0
    blocks: bool = False
    """Whether FP8 scales cover 128 of the depth, and for weights 128 rows."""


@dataclass(frozen=True)
class Streamed:
    """A tile of the plain Triton kernels."""

    rows: int
    weight_rows: int
    """For the up projection, half are of the gate."""
    step: int
    stages: int
    warps: int = 4
    early: bool = False
    """Whether a down projection asks L2 for two lines of each of its rows before it waits."""
    spare: ClassVar[int] = 0


@dataclass(frozen=True)
class Persistent:
    """The tile of the Gluon kernels. Each warp group has 64 rows, and a step is 128 bytes deep."""

    paired: bool
    """Whether each even step also asks L2 for the weights of the next."""
    staggered: bool = False
    """Whether the second group starts an FP8 tile a step late, so that their epilogues take turns.

    That takes more steps than stages.
    """
    skipping: bool = True
    """Whether a group without rows sits a tile out. That makes an expert's last tile quicker."""
    spare: int = 0
    """Rows that an expert's last tile may take beyond `rows`, to save a tile. Not with FP8."""
    rows: int = 128
    weight_rows: int = 256
    stages: int = 4


Tile = Streamed | Persistent


@dataclass(frozen=True)
class Quantizer:
    """A tile of `quantize_kernels`, which explains the terms, and the rows that it works on."""

    scaling: str
    width: int
    stride: int
    segment: int
    block: int
    units: int
    most_maxima: int = 1024
