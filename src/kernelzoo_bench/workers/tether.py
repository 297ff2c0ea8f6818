"""Make a child process end with its parent, so that no orphan keeps the GPU busy."""

import ctypes
import os
import signal

_PR_SET_PDEATHSIG = 1


def die_with(parent: int) -> None:
    """Have Linux kill this process when `parent` ends, even while it hangs in native code.

    Linux watches the thread that started the process, so that thread must outlive it. A fork clears
    the request, so each process in a chain makes its own.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # It died before the request was made.
        os._exit(1)
