"""The worker's side: build the role, then run each job that arrives on it."""

import os
import pkgutil
import sys
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

from ..schema.errors import UserError
from .failures import summary
from .tether import die_with

_owner: "Connection[Any, Any] | None" = None


def report_progress(value: object) -> None:
    """Tell the owner what the job is about to do, for it to know if the job never ends."""
    if _owner:
        _owner.send(("progress", value))


def serve_descriptor() -> None:
    """The entry point of a new Python, whose arguments are a socket and the owner's process id."""
    descriptor, owner = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    serve(Connection(descriptor), owner)


def serve(connection: "Connection[Any, Any]", parent: int | None = None) -> None:
    global _owner
    die_with(parent or os.getppid())
    os.setpgid(0, 0)  # So that stopping it also stops the compilers that it has started.
    _owner, log = connection, recv_handle(connection)
    for stream in (1, 2):  # Kernels and compilers print.
        os.dup2(log, stream)
    try:
        name, arguments = connection.recv()
        role = pkgutil.resolve_name(name)(*arguments)
        connection.send(("ready", None))
        while job := _next_job(connection):
            method, arguments = job
            value = getattr(role, method)(*arguments)
            sys.stdout.flush()
            connection.send(("result" if getattr(role, "usable", True) else "last result", value))
    except UserError as error:
        connection.send(("error", str(error)))
    except Exception as error:
        traceback.print_exc()
        sys.stdout.flush()
        connection.send(("error", summary(error)))


def _next_job(connection: "Connection[Any, Any]") -> Any:
    try:
        return connection.recv()
    except EOFError:
        return None
