"""`kernelzoo_bench.bench`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from html import escape
from statistics import median
from typing import Any

import torch
from tabulate import tabulate

from ..case import Case
from ..measure import harness, process
from ..measure.accuracy import WrongResult
from ..report import tables
from ..schema import derive, units
from ..schema.effort import FULL, Effort
from ..schema.records import UNCHECKED, CaseId, Conditions, Measurement
from ..schema.timing_warnings import run_warnings


@dataclass(frozen=True, repr=False)
class BenchResult:
    measurement: Measurement
    """It has every sample."""
    conditions: Conditions

    @property
    def seconds(self) -> float:
        """The median latency of ours."""
        return median(derive.latency(self.measurement))

    def rows(self) -> list[dict[str, Any]]:
        """One for each implementation, as `pandas.DataFrame` and `csv.DictWriter` take them."""
        measurement, found = self.measurement, []
        for name, timing in measurement.timings.items():
            seconds = median(timing.latency_seconds)
            found.append(
                {
                    "case": measurement.case.suite,
                    "implementation": name,
                    "seconds": seconds,
                    "times_ours": median(derive.speedup(measurement, name)),
                    "host_seconds": median(timing.host_seconds) if timing.host_seconds else None,
                    "peak_bytes": timing.peak_bytes,
                    "error": None if measurement.caveat == UNCHECKED else timing.error,
                    "bytes_per_second": measurement.bytes_moved / seconds or None,
                    "flops_per_second": measurement.flops / seconds or None,
                    "device": self.conditions.device,
                    "caveat": measurement.caveat,
                }
            )
        return found

    def __repr__(self) -> str:
        return "\n".join([self.measurement.case.suite, self._table("simple"), *self._notes()])

    def _repr_html_(self) -> str:
        title, notes = escape(self.measurement.case.suite), "<br>".join(map(escape, self._notes()))
        return f"<b>{title}</b>{self._table('html')}<small>{notes}</small>"

    def _table(self, style: str) -> str:
        shown = [
            {
                "": row["implementation"],
                "latency": units.seconds(row["seconds"]),
                "× ours": f"{row['times_ours']:.2f}",
                "host": row["host_seconds"] and units.seconds(row["host_seconds"]),
                "peak": units.size(row["peak_bytes"]),
                "error": None if row["error"] is None else f"{row['error']:.1e}",
                "GB/s": row["bytes_per_second"]
                and units.significant(row["bytes_per_second"] / 1e9),
                "TFLOP/s": row["flops_per_second"]
                and units.significant(row["flops_per_second"] / 1e12),
            }
            for row in self.rows()
        ]
        filled = [{k: v for k, v in row.items() if any(own[k] for own in shown)} for row in shown]
        return tabulate(filled, "keys", tablefmt=style, disable_numparse=True, stralign="right")

    def _notes(self) -> Iterator[str]:
        measurement = self.measurement
        if share := derive.ceiling_share(measurement):
            yield f"Ours reaches {median(share):.0f}% of this card's measured ceiling."
        if measurement.caveat:
            yield f"Caveat: {measurement.caveat}"
        yield from (f"Peer {peer} skipped: {why}" for peer, why in measurement.absent_peers.items())
        yield from run_warnings(self.conditions, [measurement])
        yield tables.describe(self.conditions)


def bench(case: Case, name: str | None = None, *, rounds: int = FULL.rounds) -> BenchResult:
    """Check the result of `case`, and time it beside its reference and peers, in this process.

    Raises `WrongResult`, an `AssertionError`, where ours is wrong.
    """
    if not isinstance(case, Case):
        raise TypeError(f"case is {case!r}; expected Case(inputs=..., ours=..., reference=...)")
    if not (isinstance(rounds, int) and rounds >= 1):
        raise ValueError(f"rounds is {rounds!r}; expected 1 or more")
    if case.ranks:
        raise ValueError("the case needs a process group, which only `kernelzoo profile` starts")
    device, _, conditions = process.describe(None)
    case_id = CaseId(name or getattr(case.ours, "__name__", "case"), {}, "")
    with _ready_to_time(device):
        measurement = harness.measure(case_id, case, device, effort=Effort(rounds))
    if measurement.status == "wrong":
        raise WrongResult(f"{case_id.suite}: {measurement.reason}")
    return BenchResult(measurement, conditions)


@contextmanager
def _ready_to_time(device: torch.device) -> Iterator[None]:
    """The process is the user's, so whatever is set here is set back."""
    if device.type == "cuda":
        torch.cuda.synchronize()  # The inputs may come from work on the user's stream.
        with torch.cuda.stream(torch.cuda.Stream()):  # The default one cannot capture a graph.
            try:
                yield
            finally:
                torch.cuda.synchronize()
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
