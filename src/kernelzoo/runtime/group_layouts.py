"""Gluon layouts of a tile that one warp group holds."""

from .gluon import constexpr_function, gl


@constexpr_function
def of_sums(columns, bits):
    """As a product of operands with so many `bits` leaves them."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@constexpr_function
def in_rows(columns, bits):
    """Give each thread 16 bytes of a row."""
    vector = 128 // bits
    lanes = columns // vector
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [4, 1], [1, 0])
