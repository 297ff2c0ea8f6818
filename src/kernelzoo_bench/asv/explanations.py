"""Under `asv compare`'s table: why, from the traces that both commits' runs stored."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asv.results import get_filename

from ..history import causes, findings
from ..history.findings import Effect, Finding
from ..history.journal import Contents, Journal
from ..history.policy import COMPILED_CODE, TRACKED, latency_figure
from .verdicts import Verdict


def explain(
    conf: Any,
    places: set[tuple[str, str]],
    commits: tuple[str, str],
    verdicts: list[Verdict],
    on_cpu: bool,
) -> list[Finding]:
    """Return what is worse, with causes. Without a GPU that includes harm to the compiled code."""
    effects: list[Effect] = []
    for machine, environment in places:
        base, head = (
            Journal.beside(Path(conf.results_dir, get_filename(machine, c, environment))).read()
            for c in commits
        )
        for verdict in verdicts:
            if verdict.mark == "+" and verdict.key.environment == environment:
                effects += _effect(verdict, base, head, on_cpu)
        for case in base.traces.keys() & head.traces.keys() if on_cpu else ():
            if harms := causes.harms(base.traces[case], head.traces[case]):
                effects.append(Effect("slower", case, COMPILED_CODE, None, harms))
    return findings.grouped(sorted(effects, key=lambda effect: effect.case))


def _effect(verdict: Verdict, base: Contents, head: Contents, on_cpu: bool) -> Iterator[Effect]:
    suite, _, method = verdict.key.benchmark.rpartition(".")
    case, figure = suite + (verdict.key.params or "()"), TRACKED.get(method)
    if figure and case in head.cases:
        if figure == "device_time":
            figure = latency_figure(on_cpu, head.cases[case].wall_clock)
        traces = base.traces.get(case), head.traces.get(case)
        before, after = verdict.before.value or 0, verdict.after.value or 0
        if found := causes.explain(figure, *traces, before=before, after=after):
            yield Effect("slower", case, figure, verdict.ratio, found)
