"""One commit in one environment: measure its cases in one worker, then let asv collect them.

Stock asv starts a process for every method and parameter, and each would start CUDA and measure
again. Here a case is measured once, into the journal, and its `track_` metrics are looked up.
"""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from asv import runner, util
from asv.console import log

from ...schema.records import CaseId, Measurement, is_cpu
from ...schema.units import counted
from ...store.journal import Contents, Journal
from ...suite.handover import JOURNAL_VARIABLE
from ...suite.runner import CaseRunner
from ..environment import Layered
from ..patching import replaced
from ..progress import Progress
from .cells import Cell, case_count, narrowed, routine_only, selected_cells
from .compiling import compile_missing
from .identical import copy_identical
from .look_ups import LookingUp, is_look_up, is_waited, samples_of
from .timing import measure_cases
from .tracing import add_traces


@dataclass(frozen=True)
class CommitRunner:
    """Stands in for `asv.runner.run_benchmarks`."""

    conf: Any
    progress: Progress
    only_missing: bool = False
    """Leave alone what this commit already has."""
    only_routine: bool = False
    copying: bool = False
    """Take over the measurements of a commit that has the same package."""

    def __call__(self, benchmarks: Any, env: Any, results: Any, **options: Any) -> Any:
        result_file = results._filename or "no-commit.json"  # An existing environment has none.
        journal = Journal.beside(Path(self.conf.results_dir, result_file).resolve())
        contents = journal.read()
        if contents.unreadable_lines:
            log.warning(f"Ignoring damaged lines {contents.unreadable_lines} of {journal.path}")
        known = self._reusable(contents)
        if self.only_routine:
            every, benchmarks = case_count(benchmarks), routine_only(benchmarks)
            if (kept := case_count(benchmarks)) < every:
                log.info(f"{kept} of {every} cases are routine; `-b .` selects them all.")
        if self.only_missing:
            unfinished = contents.pending  # These may have their values, and no traces yet.
            benchmarks = narrowed(
                benchmarks, lambda c: str(c.case) in unfinished or not _done(c, results, known)
            )
            if not benchmarks:
                log.info(f"Already measured; `asv run {results.commit_hash[:8]}^!` does it again.")
                return results

        rounds = options.get("run_rounds") or [1]
        # Look-ups first: they list a class's cases in the order that it declares them.
        cells = sorted(selected_cells(benchmarks), key=lambda cell: not is_look_up(cell))
        if 1 not in rounds:  # An earlier one of several interleaved rounds, which has no look-ups.
            cells = [cell for cell in cells if not is_look_up(cell)]
        cases = {str(cell.case): cell for cell in cells if cell.case}
        missing = {n: c for n, c in cases.items() if not _is_of(known.get(n), c.case)}
        taken_up = [known[name] for name in cases.keys() - missing.keys()]
        if unstored := sum(str(measurement.case) in contents.pending for measurement in taken_up):
            log.info(f"Taking up {counted(unstored, 'case')} from a run that did not finish.")
        waited = {str(c.case) for c in cells if is_waited(c) and _is_plain(options)}
        if missing:
            self._save(results)
        if missing and self.copying and isinstance(env, Layered) and _is_plain(options):
            copied = self._copy(missing, waited, env, results, journal)
            known, missing = known | copied, {n: c for n, c in missing.items() if n not in copied}

        on_gpu = not is_cpu(results.params["device"])
        tracing = 1 in rounds and isinstance(env, Layered) and not options.get("quick")
        new_runner = _runners(benchmarks.benchmark_dir, env)
        with _interruptible(), new_runner(deferred=on_gpu) as tracer:
            if todo := list(missing.values()):
                with new_runner(deferred=on_gpu) as run:
                    if on_gpu:
                        later, notes = [run, tracer][: 1 + tracing], Path(self.conf.env_dir)
                        compile_missing(todo, env, notes, new_runner, later, self.progress)
                    known |= measure_cases(
                        todo, waited, run, env, results, journal, options, self.progress
                    )
            collect = narrowed(benchmarks, lambda cell: not _would_lose(cell, results, known))
            self._collect(collect, env, results, journal, known, options)
            if tracing:
                traced = journal.read().traces.keys() - missing.keys()
                add_traces(
                    [(known[n], cell.timeout) for n, cell in cases.items() if n not in traced],
                    (lambda: tracer) if on_gpu else new_runner,
                    journal,
                    self.progress,
                    on_cpu=not on_gpu,
                    uses_triton=env.uses_triton,
                )
        if 1 in rounds and cases:
            journal.mark_stored(list(cases))
        problems = [known[name] for name in cases if known[name].status in ("wrong", "failed")]
        for problem in problems:
            if problem in taken_up:
                self.progress.measured(problem, results.commit_hash)
            results.errcode[str(problem.case)] = 1
        return results

    def _copy(
        self, cells: dict[str, Cell], waited: set[str], env: Any, results: Any, journal: Journal
    ) -> dict[str, Measurement]:
        cases = {name: cell.case for name, cell in cells.items() if cell.case}
        folder = Path(self.conf.benchmark_dir)
        copied = list(copy_identical(journal, env.package_digest, folder, cases, waited))
        for origin, count in Counter(origin for origin, _ in copied).items():
            self.progress.copied(results.commit_hash, origin, count)
        return {str(measurement.case): measurement for _, measurement in copied}

    def _reusable(self, contents: Contents) -> dict[str, Measurement]:
        return {
            name: measurement
            for name, measurement in contents.cases.items()
            if measurement.status != "failed" and (self.only_missing or name in contents.pending)
        }

    def _save(self, results: Any) -> None:
        if results.commit_hash:
            results.save(self.conf.results_dir)

    def _collect(
        self,
        benchmarks: Any,
        env: Any,
        results: Any,
        journal: Journal,
        known: dict[str, Measurement],
        options: dict[str, Any],
    ) -> None:
        stock_add = results.add_result

        def add_and_save(*args: Any, **kwargs: Any) -> None:
            stock_add(*args, **kwargs)
            if not (waited and args[0].get("kernel_case")):  # The journal has the others.
                self._save(results)

        waited = _is_plain(options)
        options = options | {
            "record_samples": True,
            "launch_method": options.get("launch_method") or self.conf.launch_method,
        }
        attributes = options.pop("extra_params", None) or {}

        def is_reported(cell: Cell) -> bool:
            """Whether its case has had its line, so that asv's table would only repeat it."""
            return is_look_up(cell) or (waited and is_waited(cell))

        # A second round of look-ups would count the same samples twice.
        once = attributes | {"rounds": 1} if "rounds" in attributes else attributes
        groups = [
            (narrowed(benchmarks, is_reported), once, log.set_level(logging.CRITICAL)),
            (narrowed(benchmarks, lambda cell: not is_reported(cell)), attributes, nullcontext()),
        ]
        log.flush()
        os.environ[JOURNAL_VARIABLE] = str(journal.path)
        try:
            with replaced(results, "add_result", add_and_save):
                for group, extra, hushed in groups:
                    spawner = partial(LookingUp, group, known, waited, runner.get_spawner)
                    if group:
                        with replaced(runner, "get_spawner", spawner), hushed:
                            runner.run_benchmarks(
                                group, env, results, extra_params=extra, **options
                            )
        finally:
            del os.environ[JOURNAL_VARIABLE]
            self._save(results)


@contextmanager
def _interruptible() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise util.UserError("Interrupted. The next run takes up the finished cases.") from None


def _is_plain(options: dict[str, Any]) -> bool:
    """Whether nothing was asked of `time_call` that only a process of asv's own would do."""
    return not any(options.get(name) for name in ("quick", "profile", "extra_params"))


def _is_of(measurement: Measurement | None, case: CaseId | None) -> bool:
    return measurement is not None and measurement.case == case


def _done(cell: Cell, results: Any, known: dict[str, Measurement]) -> bool:
    stored = cell.stored(results)
    if stored is None or not util.is_nan(stored):
        return stored is not None
    # asv stores NaN both for a skip and for a cell that `-b` left out. Only the journal can tell.
    measurement = known.get(str(cell.case))
    if measurement is None or measurement.case != cell.case:
        return False
    if measurement.status == "ok" and is_look_up(cell):
        return not samples_of(cell, measurement)
    return measurement.status == "skipped"


def _would_lose(cell: Cell, results: Any, known: dict[str, Measurement]) -> bool:
    """Running out of memory today does not undo yesterday's result. A wrong result does."""
    measurement = known.get(str(cell.case))
    unmeasured = measurement is not None and measurement.status in ("failed", "skipped")
    return unmeasured and not util.is_na(cell.stored(results))


def _runners(benchmark_dir: str, env: Any) -> Callable[..., CaseRunner]:
    python = env.run(["-c", "import sys; print(sys.executable)"]).strip()
    package = getattr(env, "package", env._project.replace("-", "_"))

    def new_runner(
        variables: Mapping[str, str] | None = None, deferred: bool = False
    ) -> CaseRunner:
        environ = os.environ | env.env_vars | dict(variables or {})
        if isinstance(env, Layered):
            environ.pop("PYTHONPATH", None)  # It would come before the commit's package.
            environ |= env.package_variables
        return CaseRunner(
            Path(benchmark_dir), package=package, python=python, environ=environ, deferred=deferred
        )

    return new_runner
