"""The error that a command reports without a traceback."""


class UsageError(Exception):
    """Nothing could be judged; the message says what to change."""
