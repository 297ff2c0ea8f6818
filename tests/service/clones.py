"""A toy project with a remote, whose benchmarks keep a list of every time that they run."""

import subprocess

from kernelzoo_bench.store.watch_log import WatchLog

from ..site.sites import Site
from ..toys import Project

# `hooks/NAME.py` runs inside the benchmark of the commit with that NAME.
BENCHMARKS = """
    import os
    from pathlib import Path

    import toy

    HOME = Path(os.environ["HOME"])

    def track_cost():
        hook, scope = HOME / "hooks" / f"{toy.NAME}.py", {"os": os, "HOME": HOME, "cost": toy.COST}
        if hook.exists():
            scope["hook"] = hook
            exec(hook.read_text(), scope)
        with (HOME / "runs").open("a") as runs:
            print(toy.NAME, file=runs)
        return scope["cost"]
"""
HANG = """
hook.unlink()
(HOME / "hanging").write_text(str(os.getpid()))
import time
time.sleep(100)
"""


class Clone(Project):
    def __init__(self, root):
        super().__init__(root, BENCHMARKS)
        self.home = root
        (root / "hooks").mkdir()
        subprocess.run(["git", "init", "-q", "--bare", root / "remote.git"], check=True)
        self.git("remote", "add", "origin", str(root / "remote.git"))
        self.environ["KERNELZOO_MACHINE"] = "here"

    def add(self, name, cost=1.0, source=""):
        return self.commit(f"NAME = {name!r}\n{source}", subject=name, cost=cost)

    def push(self):
        """As from elsewhere: only a fetch shows it here."""
        self.git(
            "push", "--quiet", "--force", str(self.home / "remote.git"), "HEAD:refs/heads/main"
        )

    def hook(self, name, code):
        (self.home / "hooks" / f"{name}.py").write_text(code)

    def take_runs(self):
        path = self.home / "runs"
        names = path.read_text().split() if path.exists() else []
        path.unlink(missing_ok=True)
        return names

    def run(self, *arguments, code=0):
        with self.start_kernelzoo(*arguments) as process:
            output, progress = process.communicate(timeout=300)
        assert process.returncode == code, progress + output
        return progress + output

    @property
    def watched(self):
        return WatchLog.of(self.root / "results", "here").read()

    @property
    def site(self):
        return Site.at(self.root / "html")
