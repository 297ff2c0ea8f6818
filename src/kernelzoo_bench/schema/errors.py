"""The error that a command reports without a traceback."""

import errno


class UserError(Exception):
    """Nothing could be judged. The message says what is wrong, and what to change."""


def one_line(error: Exception) -> str:
    """Put an error of the system, such as a full disk, in words."""
    if not (isinstance(error, OSError) and error.strerror):
        return str(error)
    where = f": {error.filename}" if error.filename else ""
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    return f"{error.strerror}{where}" + ". Free some space, and run it again." * full
