"""The error that a command reports without a traceback."""


class UserError(Exception):
    """Nothing could be judged. The message says what is wrong, and what to change."""
