"""Made-up projects with as much history as is asked for, in the files that real runs write."""

import itertools
import json
import math
import random
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from statistics import median
from typing import Any

from kernelzoo_bench.asv.config import PLUGIN
from kernelzoo_bench.schema import derive
from kernelzoo_bench.schema.records import CaseId, Conditions, Measurement, Param, Timing
from kernelzoo_bench.schema.traces import Binary, Kernel, Trace
from kernelzoo_bench.store.journal import Journal
from kernelzoo_bench.store.jsonl import FORMAT

_SAMPLES = 21
_FIRST_DAY = 1_700_000_000
_BINARY = Binary("0123456789abcdef", {"num_warps": "4", "BLOCK": "64"}, 96, 0, 1024, 400)
_SPILLING = replace(_BINARY, digest="fedcba9876543210", registers=168, spilled_bytes=48)
_BENCHMARKS: dict[str, tuple[Callable[[Measurement], list[float]], dict[str, Any]]] = {
    "track_latency": (derive.latency, {"unit": "seconds"}),
    "track_host_cost": (derive.host_cost, {"unit": "seconds", "host_clock": True}),
    "track_host_cost_vs_native": (derive.native_calls, {"unit": "x", "host_clock": True}),
    "track_speedup": (derive.speedup, {"unit": "x", "higher_is_better": True}),
    "track_speedup_vs_peer": (derive.speedup_vs_peer, {"unit": "x", "higher_is_better": True}),
    "track_peak_memory": (derive.peak_memory, {"unit": "bytes"}),
    "track_error": (derive.error, {"unit": "relative"}),
    "track_ceiling_share": (derive.ceiling_share, {"unit": "%", "higher_is_better": True}),
}

Slowdown = Callable[[int, CaseId], float | None]
"""From a commit's number and a case to the factor on its time. None makes it fail."""


@dataclass
class MadeUp:
    root: Path
    suites: dict[str, dict[str, list[Param]]]
    noise: float = 0.004
    commits: list[str] = field(default_factory=list)
    draw: random.Random = field(default_factory=lambda: random.Random(0))

    def commit(self, subjects: Sequence[str], **config: object) -> "MadeUp":
        """Make the repository, in which every commit changes the package."""
        subprocess.run(["git", "init", "-q", "--initial-branch=main", self.root], check=True)
        script = ""
        for number, subject in enumerate(subjects):
            script += (
                f"commit refs/heads/main\ncommitter T <t@example.invalid> {_date(number)} +0000\n"
                f"data {len(subject.encode())}\n{subject}\n"
                f"M 644 inline made_up/__init__.py\ndata <<END\n# {number}\nEND\n"
            )
        git = ["git", "-C", str(self.root)]
        subprocess.run([*git, "fast-import", "--quiet"], input=script.encode(), check=True)
        listed = subprocess.check_output([*git, "rev-list", "--reverse", "main"], text=True)
        self.commits = listed.split()
        usual = {"version": 1, "project": "made_up", "repo": ".", "branches": ["main"]}
        usual |= {"plugins": [PLUGIN], "environment_type": "layered"}
        (self.root / "asv.conf.json").write_text(json.dumps(usual | config))
        return self

    def measure(
        self,
        numbers: Sequence[int],
        slowdown: Slowdown = lambda number, case: 1,
        machine: str = "Made-up-GPU",
        card: str = "first",
        journals: bool = True,
        speed: float = 1,
    ) -> "MadeUp":
        """Without `journals`, the results are those of plain asv timings.

        `speed` is the factor on every implementation's time, as of a slower card.
        """
        folder = self.root / "results" / machine
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "machine.json").write_text(json.dumps({"machine": machine, "version": 1}))
        run = Conditions("", machine, "A CPU", {"torch": "2"}, driver="580", card_id=card)
        benchmarks = _BENCHMARKS if journals else {"time_call": _BENCHMARKS["track_latency"]}
        listed: dict[str, Any] = {"version": 2}
        for number in numbers:
            rows = {}
            entries: list[object] = [{"run": run}]
            for suite, axes in self.suites.items():
                texts = [list(map(repr, axis)) for axis in axes.values()]
                combinations = itertools.product(*axes.values())
                cases = [
                    CaseId(suite, dict(zip(axes, c, strict=True)), "1.1") for c in combinations
                ]
                factors = [slowdown(number, case) for case in cases]
                measured = [
                    self._measurement(*own, speed) for own in zip(cases, factors, strict=True)
                ]
                for name, (metric, traits) in benchmarks.items():
                    samples = [
                        list(map(_short, metric(m))) if m.timings else None for m in measured
                    ]
                    values = [own and median(own) for own in samples]
                    rows[f"{suite}.{name}"] = [values, texts, "1.1", samples]
                    listed[f"{suite}.{name}"] = traits | {
                        "name": f"{suite}.{name}",
                        "params": texts,
                        "param_names": list(axes),
                        "version": "1.1",
                        "kernel_case": journals,
                    }
                for m, factor in zip(measured, factors, strict=True) if journals else ():
                    entries += [{"case": m}, {"trace": _trace(m.case, factor)}]
            self._store(folder, number, rows, entries * journals)
        (folder.parent / "benchmarks.json").write_text(json.dumps(listed))
        return self

    def _store(self, folder: Path, number: int, rows: object, entries: list[Any]) -> None:
        file = folder / f"{self.commits[number][:8]}-env.json"
        data = {
            "version": 2,
            "commit_hash": self.commits[number],
            "date": 1000 * _date(number),
            "env_name": "env",
            "params": {"machine": folder.name, "device": folder.name},
            "result_columns": ["result", "params", "version", "samples"],
            "results": rows,
        }
        file.write_text(json.dumps(data))
        if entries:
            lines = (json.dumps({"format": FORMAT, **e}, default=vars) + "\n" for e in entries)
            Journal.beside(file).path.write_text("".join(lines))

    def _measurement(self, case: CaseId, factor: float | None, speed: float) -> Measurement:
        if factor is None:
            return Measurement(case, "failed", "CUDA error: an illegal memory access")
        size = math.prod(v for v in case.params.values() if isinstance(v, int))
        floor = size * 1e-8

        def samples(seconds: float) -> list[float]:
            level = seconds * self.draw.gauss(1, self.noise)
            return [_short(level * own) for own in (0.999, 1, 1.001)] * (_SAMPLES // 3)

        times = {"ours": 1.1 * factor, "eager": 9, "rival": 1.65}
        timings = {
            name: Timing(samples((floor + 1e-6) * own * speed), samples(2e-5), 4096 * size, 2e-3)
            for name, own in times.items()
        }
        return Measurement(
            case,
            "ok",
            timings=timings,
            bytes_moved=30_000 * size,
            floor_seconds=floor,
            native_call_seconds=samples(1e-5),
        )


def _trace(case: CaseId, factor: float | None) -> Trace:
    binaries = {"norm_fwd": _BINARY, "norm_bwd": _SPILLING if (factor or 1) > 1 else _BINARY}
    return Trace(case, kernels=[Kernel(n, 1, None, [8, 1, 1], b) for n, b in binaries.items()])


@lru_cache(64)
def _short(value: float) -> float:
    return float(f"{value:.5g}")


def _date(number: int) -> int:
    return _FIRST_DAY + 3600 * number
