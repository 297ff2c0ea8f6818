"""Give asv the values that are measured already, without a process for each.

A suite has over a thousand, and each process would import the benchmarks and read the journal.
"""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...schema import derive
from ...schema.records import Measurement
from ...suite.handover import tracked
from .cells import Cell, selected_cells


def is_look_up(cell: Cell) -> bool:
    return cell.case is not None and "figure" in cell.benchmark


def is_waited(cell: Cell) -> bool:
    return cell.case is not None and cell.benchmark["name"].endswith(".time_call")


def samples_of(cell: Cell, measurement: Measurement) -> list[float]:
    if is_waited(cell):
        return measurement.waited_seconds
    samples: list[float] = getattr(derive, cell.benchmark["figure"])(measurement)
    return samples


class LookingUp:
    """Stands in for asv's spawner, and starts that only if some benchmark has to run."""

    def __init__(
        self,
        benchmarks: Any,
        known: Mapping[str, Measurement],
        waited: bool,
        new_spawner: Callable[..., Any],
        *arguments: Any,
        **options: Any,
    ) -> None:
        """`waited` is whether the worker's samples will do for `time_call`."""

        def answered(cell: Cell) -> bool:
            if waited and is_waited(cell):
                measurement = known[str(cell.case)]
                return measurement.status != "ok" or bool(measurement.waited_seconds)
            return is_look_up(cell)

        cells = list(selected_cells(benchmarks))
        self._known = known
        self._cells = {
            cell.benchmark["name"] + f"-{cell.index}" * bool(cell.benchmark["params"]): cell
            for cell in cells
            if answered(cell) and not cell.benchmark.get("setup_cache_key")
        }
        needed = len(self._cells) < len(cells)
        self._stock: Any = new_spawner(*arguments, **options) if needed else None

    def run(self, name: str, result_file_name: str, **options: Any) -> Any:
        """Return the output and the exit code, as `KernelBenchmark`'s method would leave them."""
        if name not in self._cells:
            return self._stock.run(name=name, result_file_name=result_file_name, **options)
        cell = self._cells[name]
        measurement = self._known[str(cell.case)]
        if measurement.status not in ("ok", "skipped"):
            return f"{measurement.status}: {measurement.reason}", 1
        result = tracked(samples_of(cell, measurement)) if measurement.status == "ok" else math.nan
        Path(result_file_name).write_text(json.dumps(result))
        return "", 0

    def preimport(self) -> Any:
        return self._stock.preimport() if self._stock else (True, "")

    def create_setup_cache(self, *arguments: Any) -> Any:
        return self._stock.create_setup_cache(*arguments)

    def interrupt(self) -> None:
        if self._stock:
            self._stock.interrupt()

    def close(self) -> None:
        if self._stock:
            self._stock.close()
