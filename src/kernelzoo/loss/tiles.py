"""Tile rules for the losses, tuned on an H100."""

from dataclasses import dataclass

import torch

from ..runtime.device import Device
from ..runtime.sizes import ceil_div, power_of_two

VECTOR_BYTES = 16
REDUCE_BLOCK, REDUCE_WARPS = 4096, 16
RESCALE_BLOCK, RESCALE_WARPS, RESCALE_PROGRAMS_PER_SM = 8192, 8, 8

# Each chunk of a batch rounds the weight's gradient once more, outside the rows kept in fp32.
_MOST_ROUNDINGS = 5
_FREQUENT_LABELS = 256
# With fewer rows, adding a chunk to the weight's gradient is bound by memory.
_LEAST_CHUNK_ROWS = 1024
_SMALL_CHUNK_BYTES = 64 << 20
# The GEMM for x's gradient has few, long tiles. At 1,664 or 1,792 rows its last wave is so
# empty that the whole op takes a tenth longer.
_CHUNK_UNIT = 512
_LEAST_SPLIT_CLASSES = 1024
# Where x's gradient is this small a share of the peak, the last chunks are as large as the first.
_NEGLIGIBLE_SHARE = 0.02

_FROZEN_TOKEN_BYTES, _FROZEN_CHUNK_BYTES = 64 << 10, 256 << 20
# With fewer rows, a chunk's GEMMs are bound by reading the weight.
_LEAST_FROZEN_ROWS, _FROZEN_UNIT = 256, 128

FUSED_DTYPE = torch.bfloat16
"""fp16 has too little range."""
FUSED_BLOCK = 1024
_LEAST_FUSED_ROWS = 256

SHORT_ROWS = 16
SHORT_LOGITS = 32, 256
"""Of a short batch's first GEMM: the columns that a program writes, and K of a step."""
_SHORT_PROGRAMS_PER_SM, _MOST_SPLITS = 4, 64


@dataclass(frozen=True)
class Tile:
    block: int
    warps: int

    @property
    def lanes(self) -> int:
        return 32 * self.warps


def _tile(classes: int, vector: int, most_warps: int, steps: int) -> Tile:
    """A thread takes two vectors at a time. A short row gets fewer warps, each with `steps`."""
    warps = min(most_warps, max(1, power_of_two(classes) // (64 * vector * steps)))
    return Tile(64 * vector * warps, warps)


def forward(device: Device, rows: int, classes: int, vector: int) -> Tile:
    if rows <= device.sm_count:
        return _tile(classes, vector, 32, 1)
    return _tile(classes, vector, 16, 4)


def backward(classes: int, vector: int) -> Tile:
    return _tile(classes, vector, 4, 1)


def both(classes: int, vector: int) -> Tile:
    """A long row gets a whole SM, so that the rows in work fit in L2."""
    return _tile(classes, vector, 32, 4)


def whole_vectors(classes: int, itemsize: int) -> tuple[int, int]:
    """Return the nearest numbers of classes, below and above, that a large head's GEMMs take.

    In half precision cuBLAS is about five times as slow unless they fill whole vectors.
    """
    if itemsize > 2 or classes < _LEAST_SPLIT_CLASSES:
        return classes, classes
    vector = VECTOR_BYTES // itemsize
    return classes // vector * vector, ceil_div(classes, vector) * vector


@dataclass(frozen=True)
class Chunks:
    """How a batch goes through the head."""

    sizes: list[int]
    wide_rows: int
    """How many rows of the weight's gradient need a sum in fp32, beside or in place of its own."""


def chunk_rows(hidden: int, classes: int, itemsize: int) -> int:
    """A chunk's logits take about 3/8 of the weight's memory, if that leaves them enough rows."""
    small = _SMALL_CHUNK_BYTES // max(classes * itemsize, 1)
    return max(_LEAST_CHUNK_ROWS, hidden * 3 // 8, small) // _CHUNK_UNIT * _CHUNK_UNIT


def chunks(rows: int, hidden: int, classes: int, itemsize: int, weight_grad: bool) -> Chunks:
    most = chunk_rows(hidden, classes, itemsize)
    count, wide_rows = ceil_div(rows, most), 0
    if weight_grad and itemsize < 4 and count > 1:
        small = 4 * classes * hidden <= _SMALL_CHUNK_BYTES
        # An fp32 sum of it all takes as much memory as the logits of 2 * hidden rows.
        if small or rows > _MOST_ROUNDINGS * (most + 2 * hidden):
            wide_rows = classes
        else:
            count, wide_rows = min(count, _MOST_ROUNDINGS), min(classes, _FREQUENT_LABELS)
            largest = ceil_div(rows, count * _CHUNK_UNIT) * _CHUNK_UNIT
            if rows * hidden <= _NEGLIGIBLE_SHARE * classes * (hidden + largest):
                count = ceil_div(rows, largest)
    # The larger ones go first, when the least of x's gradient exists.
    sizes = []
    for left in range(count, 0, -1):
        sizes.append(min(rows, ceil_div(rows, left * _CHUNK_UNIT) * _CHUNK_UNIT))
        rows -= sizes[-1]
    return Chunks(sizes, wide_rows)


def frozen_chunks(rows: int, classes: int, itemsize: int) -> Chunks:
    """For `linear_logprobs` without the weight's gradient, where chunks cost no extra rounding."""
    most = min(rows * _FROZEN_TOKEN_BYTES, _FROZEN_CHUNK_BYTES) // (classes * itemsize)
    most = max(_LEAST_FROZEN_ROWS, most // _FROZEN_UNIT * _FROZEN_UNIT)
    return Chunks([min(most, rows - first) for first in range(0, rows, most)], 0)


def logprobs(classes: int, vector: int, gradient: bool) -> tuple[int, int]:
    """Return the warps and stages. For a gradient, the rows in work have to fit in L2."""
    return _tile(classes, vector, 16 if gradient else 8, 2).warps, 3


def is_fused(rows: int, hidden: int, classes: int, dtype: torch.dtype) -> bool:
    """Whether `fused_head` takes the batch."""
    in_vectors = hidden > 0 and 2 * hidden % VECTOR_BYTES == 0
    large = rows >= _LEAST_FUSED_ROWS and classes >= _LEAST_SPLIT_CLASSES
    return dtype == FUSED_DTYPE and in_vectors and large


def fused_chunks(rows: int, hidden: int, classes: int, weight_grad: bool) -> Chunks:
    """The GEMM of `fused_head` needs a tile of rows, which the last chunk may have to borrow."""
    found = chunks(rows, hidden, classes, FUSED_DTYPE.itemsize, weight_grad)
    if found.sizes[-1] >= _LEAST_FUSED_ROWS:
        return found
    *sizes, lender, last = found.sizes
    return Chunks([*sizes, lender - _LEAST_FUSED_ROWS, last + _LEAST_FUSED_ROWS], found.wide_rows)


def is_short(rows: int, hidden: int, classes: int, itemsize: int) -> bool:
    """Whether `short_kernels` take the batch."""
    in_vectors = hidden > 0 and hidden * itemsize % VECTOR_BYTES == 0
    return (
        0 < rows <= SHORT_ROWS and itemsize == 2 and in_vectors and classes >= _LEAST_SPLIT_CLASSES
    )


def short_gradient(device: Device) -> tuple[int, int]:
    """As `SHORT_LOGITS`, for x's gradient. On sm_80, Triton 3.6 spills with the longer step."""
    return 128, 32 if device.capability == 80 else 64


def short_split_k(device: Device, hidden: int) -> int:
    """Split the classes so that the programs for x's gradient fill one wave."""
    programs = _SHORT_PROGRAMS_PER_SM * device.sm_count
    return max(1, min(_MOST_SPLITS, programs // ceil_div(hidden, short_gradient(device)[0])))
