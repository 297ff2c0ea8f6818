"""Two ways to put our code in asv's path."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from asv import util
from asv.console import log

from ..schema.errors import UserError, one_line


def wrap_classmethod(
    owner: type, name: str, wrapper: Callable[..., Any], exit_code: int | None = None
) -> None:
    """From now on, calls reach `wrapper`, with the stock method as its first argument.

    An error becomes one line. asv then exits with 1, unless `exit_code` says otherwise.
    """
    stock = getattr(owner, name)

    def wrapped(*args: Any, **options: Any) -> Any:
        try:
            return wrapper(stock, *args, **options)
        except (UserError, util.UserError, OSError) as error:
            if exit_code is None:
                raise util.UserError(one_line(error)) from None
            try:
                log.error(one_line(error))
            except BrokenPipeError:  # The reader, such as `head`, has gone.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return exit_code

    setattr(owner, name, staticmethod(wrapped))


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    stock = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, stock)
