"""What both commits' journals add to `asv compare`: why a figure changed."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from asv.results import get_filename

from ..history import causes, figures, findings
from ..history.baselines import baseline_moved
from ..history.findings import Effect, Finding
from ..history.journal import Contents, Journal
from ..history.policy import COMPILED_CODE, TRACKED, latency_figure
from .verdicts import Verdict

Journals = dict[str, tuple[Contents, Contents]]
"""For each environment, the base's and the head's."""

_UNTIMED = ("track_peak_memory", "track_error")
_LEAST_MOVE = 1.1


def read_journals(conf: Any, places: set[tuple[str, str]], commits: tuple[str, str]) -> Journals:
    """Each of `places` is a machine and an environment."""

    def read(machine: str, commit: str, environment: str) -> Contents:
        file = Path(conf.results_dir, get_filename(machine, commit, environment))
        return Journal.beside(file).read()

    return {env: (read(on, commits[0], env), read(on, commits[1], env)) for on, env in places}


def excused(verdict: Verdict, journals: Journals, traits: Mapping[str, Any]) -> Verdict:
    """Put a change that the host's clock shows on a GPU down to the host, if a baseline has it."""
    case, method = _case_and_method(verdict)
    if verdict.mark not in ("+", "-") or method in _UNTIMED:
        return verdict
    old, new = (own.cases.get(case) for own in journals[verdict.key.environment])
    if not (old and new and all(m.status == "ok" and figures.is_sound(m) for m in (old, new))):
        return verdict
    if not (new.wall_clock or traits.get("host_clock")):
        return verdict
    time = figures.latency if new.wall_clock else figures.host_cost
    if not (time(old) and time(new)):
        return verdict
    ratio = median(time(new)) / median(time(old))
    # Our own time must have gone the way of the figure, and far enough to have a direction.
    agrees = ratio > _LEAST_MOVE if verdict.mark == "+" else ratio < 1 / _LEAST_MOVE
    moved = agrees and baseline_moved(ratio, [old], [new], host_cost=not new.wall_clock)
    return replace(verdict, mark="~") if moved else verdict


def explain(journals: Journals, verdicts: list[Verdict], on_cpu: bool) -> list[Finding]:
    """Return what is worse, with causes. Without a GPU that includes harm to the compiled code."""
    effects: list[Effect] = []
    for environment, (base, head) in journals.items():
        for verdict in verdicts:
            if verdict.mark == "+" and verdict.key.environment == environment:
                effects += _effect(verdict, base, head, on_cpu)
        for case in base.traces.keys() & head.traces.keys() if on_cpu else ():
            if harms := causes.harms(base.traces[case], head.traces[case]):
                effects.append(Effect("slower", case, COMPILED_CODE, None, harms))
    return findings.grouped(sorted(effects, key=lambda effect: effect.case))


def _case_and_method(verdict: Verdict) -> tuple[str, str]:
    suite, _, method = verdict.key.benchmark.rpartition(".")
    return suite + (verdict.key.params or "()"), method


def _effect(verdict: Verdict, base: Contents, head: Contents, on_cpu: bool) -> Iterator[Effect]:
    case, method = _case_and_method(verdict)
    figure = TRACKED.get(method)
    if figure and case in head.cases:
        if figure == "device_time":
            figure = latency_figure(on_cpu, head.cases[case].wall_clock)
        traces = base.traces.get(case), head.traces.get(case)
        before, after = verdict.before.value or 0, verdict.after.value or 0
        if found := causes.explain(figure, *traces, before=before, after=after):
            yield Effect("slower", case, figure, verdict.ratio, found)
