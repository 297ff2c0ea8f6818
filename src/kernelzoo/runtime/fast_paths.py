"""Tell the user, once, when a fast path is off."""

import warnings


class FastPathWarning(UserWarning):
    """The GPU or the Triton release rules out a faster way to run an op. Results stay right."""


_warned: set[str] = set()


def warn_once(message: str) -> None:
    # Python's own once-per-line filter starts afresh whenever any library changes the filters.
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, FastPathWarning, stacklevel=2)
