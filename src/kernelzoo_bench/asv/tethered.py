"""Run asv's benchmark script so that it, and each process it forks, ends when asv does."""

import os
import runpy
import sys

from ..measure.tether import die_with

if __name__ == "__main__":
    _, asv_process, *sys.argv = sys.argv
    die_with(int(asv_process))
    server = os.getpid()
    # A fork clears the request, and later descendants are their own parents' business.
    os.register_at_fork(after_in_child=lambda: os.getppid() == server and die_with(server))
    os.environ.pop("TRITON_INTERPRET", None)
    runpy.run_path(sys.argv[0], run_name="__main__")
