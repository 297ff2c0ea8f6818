"""Gluon layouts of a tile that one warp group (four warps) holds in registers."""

from ..gluon import constexpr_function, gl


@constexpr_function
def accumulator_layout(columns, bits):
    """The layout of a `wgmma` accumulator, for operands of so many `bits`."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@constexpr_function
def row_layout(columns, bits, each=16):
    """Give `each` thread so many bytes of a row."""
    vector = 8 * each // bits
    lanes = columns // vector
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [4, 1], [1, 0])
