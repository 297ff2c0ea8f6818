"""Cells: the unit of asv's results, one benchmark at one combination of parameters."""

import ast
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ...schema.records import CaseId


@dataclass(frozen=True)
class Cell:
    benchmark: dict[str, Any]
    index: int
    case: CaseId | None
    """None for a plain asv benchmark."""

    @property
    def timeout(self) -> float:
        return float(self.benchmark["timeout"])

    def stored(self, results: Any) -> Any:
        """Return the stored value: None for none or a failure, NaN for a skip."""
        name = self.benchmark["name"]
        if name not in results.get_result_keys({name: self.benchmark}):
            return None
        return results.get_result_value(name, self.benchmark["params"])[self.index]


def selected_cells(benchmarks: Any) -> Iterator[Cell]:
    for name, benchmark in benchmarks.items():
        selection = benchmarks.benchmark_selection.get(name)
        for index, texts in enumerate(itertools.product(*benchmark["params"])):
            if selection is None or index in selection:
                yield Cell(benchmark, index, _case(benchmark, texts))


def narrowed(benchmarks: Any, keep: Callable[[Cell], bool]) -> Any:
    """Return `benchmarks` with only some cells selected. asv leaves the others as they are."""
    kept: dict[str, list[int]] = {}
    for cell in filter(keep, selected_cells(benchmarks)):
        kept.setdefault(cell.benchmark["name"], []).append(cell.index)
    fewer = benchmarks.filter_out(benchmarks.keys() - kept.keys())
    fewer.benchmark_selection.update(kept)
    return fewer


def routine_only(benchmarks: Any) -> Any:
    """Leave out the cases that their class keeps for a run with `-b`."""

    def is_routine(cell: Cell) -> bool:
        if not cell.case:
            return True
        routine = benchmarks.get(f"{cell.case.suite}.time_call", {}).get("routine", {})
        return all(cell.case.params[name] in kept for name, kept in routine.items())

    return narrowed(benchmarks, is_routine)


def case_count(benchmarks: Any) -> int:
    return len({str(cell.case) for cell in selected_cells(benchmarks) if cell.case})


def _case(benchmark: dict[str, Any], texts: tuple[str, ...]) -> CaseId | None:
    if not benchmark.get("kernel_case"):
        return None
    params = dict(zip(benchmark["param_names"], map(ast.literal_eval, texts), strict=True))
    return CaseId(benchmark["name"].rpartition(".")[0], params, benchmark["version"])
