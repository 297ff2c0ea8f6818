"""Two ways to put our code in asv's path."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from asv import util

from ..schema.errors import UserError


def wrap_classmethod(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on, calls reach `wrapper`, with the stock method as its first argument."""
    stock = getattr(owner, name)

    def wrapped(*args: Any, **options: Any) -> Any:
        try:
            return wrapper(stock, *args, **options)
        except UserError as error:
            raise util.UserError(str(error)) from None  # Which asv prints without a traceback.

    setattr(owner, name, staticmethod(wrapped))


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    stock = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, stock)
