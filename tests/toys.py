"""Small projects for the tracker and the harness to measure."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from textwrap import dedent

from kernelzoo_bench.store.journal import SUFFIX, Journal

CONFIG = json.loads((Path(__file__).parents[1] / "asv.conf.json").read_text()) | {"project": "toy"}
CONFIG.pop("check", None)

# No torch, so that a whole asv command takes a second or two.
PLAIN_BENCHMARKS = """
    import toy

    def track_cost():
        return toy.COST

    def track_speedup():
        return {"samples": [toy.SPEEDUP * (1 + i / 1000) for i in range(11)], "number": 1}

    track_speedup.unit = "x"
    track_speedup.higher_is_better = True
"""

KERNEL_BENCHMARKS = """
    import torch
    from kernelzoo_bench.asv.benchmark import KernelBenchmark
    from kernelzoo_bench.case import Case, require

    class Double(KernelBenchmark):
        param_names = ["size"]
        params = [[8, 16, 32]]
        op, factor = "double", 2

        def case(self, size):
            return Case(
                inputs=lambda draw: [draw.normal(size, dtype=torch.float32)],
                ours=require("toy", self.op),
                reference=lambda x: x * self.factor,
                bytes_moved=8 * size,
            )

    class Triple(Double):
        params = [[64]]
        op, factor = "triple", 3
"""

DOUBLE = "def double(x): return x + x\n"


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class Project:
    """A git repository with a package `toy`, measured on the CPU with no terminal or index."""

    def __init__(self, root, benchmarks=PLAIN_BENCHMARKS, **config):
        self.root = root / "project"
        self.environ = {k: v for k, v in os.environ.items() if not k.startswith("KERNELZOO_")} | {
            "HOME": str(root),
            "CUDA_VISIBLE_DEVICES": "",
            "PIP_NO_INDEX": "1",
            "COLUMNS": "200",
        }
        self.write("benchmarks/__init__.py", "")
        self.write("benchmarks/bench.py", benchmarks)
        self.write(".gitignore", ".asv\nresults\nhtml\n__pycache__\n")
        self.configure(**config)
        self.git("init", "--initial-branch=main")

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text))

    def configure(self, **config):
        self.write("asv.conf.json", json.dumps(CONFIG | config))

    def git(self, *arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        command = ["git", *identity, *arguments]
        return subprocess.check_output(command, cwd=self.root, env=self.environ, text=True).strip()

    def commit(self, source="", subject="Change the toy", cost=1.0, speedup=2.0):
        if source is not None:
            self.write("src/toy/__init__.py", f"COST={cost}\nSPEEDUP={speedup}\n{dedent(source)}")
        self.git("add", ".")
        self.git("commit", "--allow-empty", "-m", subject)
        return self.git("rev-parse", "HEAD")

    def start(self, *arguments, **environ):
        return subprocess.Popen(
            [sys.executable, "-m", "asv", *arguments],
            cwd=self.root,
            env=self.environ | environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def asv(self, *arguments, code=0, **environ):
        with self.start(*arguments, **environ) as process:
            output = process.communicate(timeout=300)[0]
        assert process.returncode == code, output
        return output

    def start_kernelzoo(self, *arguments):
        script = "import sys; from kernelzoo_bench.cli.main import main; sys.exit(main())"
        return subprocess.Popen(
            [sys.executable, "-c", script, *arguments],
            cwd=self.root,
            env=self.environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def kernelzoo(self, *arguments, code=0):
        with self.start_kernelzoo(*arguments) as process:
            output, progress = process.communicate(timeout=300)
        assert process.returncode == code, progress + output
        return output

    def result_files(self, commit="", machine="*"):
        found = (self.root / "results").glob(f"{machine}/{commit[:8]}*-*.json")
        return sorted(found)

    def stored(self, commit, benchmark, column="result"):
        (file,) = self.result_files(commit)
        data = json.loads(file.read_text())
        row = data["results"][f"bench.{benchmark}"]
        return dict(zip(data["result_columns"], row, strict=False)).get(column)

    def measured(self):
        return {json.loads(file.read_text())["commit_hash"] for file in self.result_files()}

    def journal(self, commit):
        (file,) = (self.root / "results").glob(f"*/{commit[:8]}*{SUFFIX}")
        return Journal(file)

    def journal_entries(self, commit, kind):
        lines = map(json.loads, self.journal(commit).path.read_text().splitlines())
        return [line[kind] for line in lines if kind in line]
