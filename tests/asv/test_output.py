"""What `asv run` prints."""

import errno
import os
import pty
import subprocess
import sys
import termios
import threading
from contextlib import suppress

import pytest

from kernelzoo_bench.report.heartbeat import Heartbeat

from ..toys import DOUBLE

BOTH = DOUBLE + "def triple(x): return x * 3\n"


def test_a_log_has_a_line_for_each_case_and_a_summary(kernels):
    commit = kernels.commit(BOTH)
    lines = kernels.asv("run").splitlines()
    cases = [line for line in lines if "bench." in line]
    assert len(cases) == 4 and len(lines) < 20
    assert all(" µs, " in line and "× eager, peak " in line for line in cases)
    assert f"Measured 4 cases at {commit[:8]}" in lines[-1]


@pytest.mark.thorough
def test_verbose_brings_the_tables_back(kernels):
    kernels.commit(BOTH)
    assert "bench.Double.track_error" in kernels.asv("run", "-v", "-b", "Double")


def test_one_error_is_printed_once(kernels):
    kernels.commit("import no_such_module")
    output = kernels.asv("run", code=2)
    assert (output.count("no_such_module"), output.count("as above")) == (1, 3)


@pytest.mark.thorough
def test_a_terminal_has_a_bar_with_the_time_left(kernels):
    kernels.commit(BOTH)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    command, shown = [sys.executable, "-m", "asv", "run"], b""
    with subprocess.Popen(command, cwd=kernels.root, env=kernels.environ, stdout=theirs):
        os.close(theirs)
        with suppress(OSError):
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    assert "Measuring 2/4 |" in shown.decode() and " left" in shown.decode()


def test_silence_is_broken_with_what_is_going_on():
    said, heard = [], threading.Event()
    heartbeat = Heartbeat(lambda text: (said.append(text), heard.set()), quiet_seconds=0.01)
    heartbeat.doing("compiling")
    with heartbeat:
        assert heard.wait(30)
    assert said[0].startswith("Still at it") and said[0].endswith(": compiling")


def test_a_full_disk_gets_one_line(kernels):
    commit = kernels.commit(BOTH)
    kernels.asv("run", "-b", "Triple.track_error")
    journal = kernels.journal(commit).path
    journal.unlink()
    script = f"""if True:
        from asv.main import main
        from kernelzoo_bench.store import jsonl
        def full(path, entry):
            raise OSError({errno.ENOSPC}, "No space left on device", str(path))
        jsonl.append = full
        main()
    """
    command = [sys.executable, "-c", script, "run"]
    done = subprocess.run(
        command, cwd=kernels.root, env=kernels.environ, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (1, "")
    assert f"No space left on device: {journal}" in done.stdout.splitlines()[-1]
