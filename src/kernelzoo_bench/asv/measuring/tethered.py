"""Run asv's benchmark script so that it, and each process it forks, ends when asv does."""

import atexit
import gc
import os
import runpy
import sys
from functools import partial

from ...suite.provenance import Provenance
from ...workers.tether import die_with


def _tether_child(server: int) -> None:
    # A fork clears the request. Later descendants are their own parents' business.
    if os.getppid() == server:
        die_with(server)


if __name__ == "__main__":
    _, asv_process, *sys.argv = sys.argv
    die_with(int(asv_process))
    os.register_at_fork(after_in_child=partial(_tether_child, os.getpid()))
    os.environ.pop("TRITON_INTERPRET", None)
    if provenance := Provenance.inherited():
        provenance.enforce()
    if sys.argv[1] == "discover":  # It only imports, and collections would add a third to that.
        gc.disable()
        atexit.register(gc.freeze)
    runpy.run_path(sys.argv[0], run_name="__main__")
