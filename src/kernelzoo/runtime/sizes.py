"""Integer arithmetic for tile rules. Triton's own versions are untyped, and slow to call."""


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def power_of_two(size: int) -> int:
    """Return the least one that is at least `size`."""
    return 1 << (size - 1).bit_length()
