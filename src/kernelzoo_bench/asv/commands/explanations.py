"""What both commits' journals add to `asv compare`: why a metric changed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asv.results import get_filename

from ...regression import causes, findings
from ...regression.findings import Effect, Finding
from ...regression.rules.stored_pair import CellChange, Journals, case_and_method
from ...schema.metrics import COMPILED_CODE, tracked_by
from ...store.journal import Contents, Journal


def read_journals(conf: Any, places: set[tuple[str, str]], commits: tuple[str, str]) -> Journals:
    """Each of `places` is a machine and an environment."""

    def read(machine: str, commit: str, environment: str) -> Contents:
        file = Path(conf.results_dir, get_filename(machine, commit, environment))
        return Journal.beside(file).read()

    return {env: (read(on, commits[0], env), read(on, commits[1], env)) for on, env in places}


def explain(journals: Journals, changes: list[CellChange], on_cpu: bool) -> list[Finding]:
    """Return what is worse, with causes. Without a GPU that includes harm to the compiled code."""
    effects: list[Effect] = []
    for environment, (base, head) in journals.items():
        for change in changes:
            if change.mark == "+" and change.key.environment == environment:
                effects += _effect(change, base, head, on_cpu)
        for case in base.traces.keys() & head.traces.keys() if on_cpu else ():
            if harms := causes.harms(base.traces[case], head.traces[case]):
                effects.append(Effect("slower", case, COMPILED_CODE.name, None, harms))
    return findings.grouped(sorted(effects, key=lambda effect: effect.case))


def _effect(change: CellChange, base: Contents, head: Contents, on_cpu: bool) -> Iterator[Effect]:
    case, method = case_and_method(change)
    if case in head.cases:
        metric = tracked_by(method, on_cpu, head.cases[case].wall_clock)
        traces = base.traces.get(case), head.traces.get(case)
        before, after = change.before.value or 0, change.after.value or 0
        if metric.judged and (
            found := causes.explain(metric.name, *traces, before=before, after=after)
        ):
            yield Effect("slower", case, metric.name, change.ratio, found)
