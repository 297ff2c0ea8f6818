"""A role for the tests' workers."""

import os
import signal
import subprocess
import time

from kernelzoo_bench.workers.child import report_progress


class Toy:
    def __init__(self, starts=True, delay=0):
        if not starts:
            raise ValueError("no start")
        time.sleep(delay)

    def pid(self, *ignored):
        print("chatter")
        return os.getpid()

    def last(self):
        self.usable = False
        return os.getpid()

    def fail(self, how):
        report_progress(how)
        print("about to", how, flush=True)
        if how == "raise":
            raise KeyError("planted")
        if how == "hang":
            time.sleep(600)
        if not os.fork():  # It keeps the worker's socket open.
            time.sleep(600)
        os.kill(os.getpid(), signal.SIGKILL)

    def start_child(self):
        return subprocess.Popen(["sleep", "600"]).pid
