"""Changes grouped by their cause, so that one that hits many shapes is said once."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..schema import units
from ..schema.comparisons import Cause, Comparison
from . import causes
from .causes import KINDS, OF_A_KERNEL

_ORDER = (
    *("wrong", "failing", "slower", "upgrade", "undecided", "accepted", "skipped", "retired"),
    *("environment", "dismissed", "recovered", "faster", "fixed"),
)
_MOST_SUITES = 3
_MOST_CAUSES = 4

_Key = tuple[str, str, tuple[str, ...]]


@dataclass(frozen=True)
class Effect:
    """One metric of one case."""

    outcome: str
    case: str
    metric: str
    ratio: float | None
    causes: list[Cause]
    note: str = ""
    first_ratio: float | None = None
    """Its size before a part of it was undone."""


@dataclass(frozen=True)
class Finding:
    outcome: str
    title: str
    causes: list[str]
    cases: list[str]
    """The most affected first."""
    metrics: list[str]
    note: str


def of_check(comparisons: Iterable[Comparison]) -> list[Finding]:
    return grouped(effect for comparison in comparisons for effect in _effects(comparison))


def grouped(effects: Iterable[Effect]) -> list[Finding]:
    return [finding(own) for own in groups(effects)]


def groups(effects: Iterable[Effect]) -> list[list[Effect]]:
    """Return those of each cause together, the gravest first."""
    found: dict[_Key, list[Effect]] = defaultdict(list)
    for effect in effects:
        found[effect.outcome, effect.note, _subject(effect)].append(effect)
    # One edit can change several kernels of an op, and which of them loses most varies by shape.
    for key in sorted(found, key=lambda key: len(found[key])):
        changed = {c.subject for e in found[key] for c in e.causes if c.kind in OF_A_KERNEL}
        kin = [(*key[:2], (kernel,)) for kernel in sorted(changed)]
        if key in kin and (other := next((k for k in kin if k != key and k in found), None)):
            found[other] += found.pop(key)
    return sorted(
        found.values(), key=lambda own: (_ORDER.index(own[0].outcome), -max(map(_size, own)))
    )


def failure(reason: str, what: str = "") -> Cause:
    """Reasons that differ only in their numbers are one cause."""
    return Cause("failure", re.sub(r"[\d.]+(e[-+]\d+)?|\binf\b", "", reason), f"{what}{reason}")


def _effects(comparison: Comparison) -> Iterator[Effect]:
    name, outcome = str(comparison.case), comparison.outcome
    if outcome in ("wrong", "failing"):
        what = "a wrong result: " if outcome == "wrong" else ""
        changed = causes.kernel_changes(comparison.base.trace, comparison.head.trace)
        yield Effect(outcome, name, "", None, [failure(comparison.reason, what), *changed])
    elif outcome == "fixed":
        yield Effect(outcome, name, "", None, [failure(comparison.reason)])
    for j in comparison.judgements:
        if j.verdict in ("slower", "faster"):
            kind = j.verdict if j.accepted is None else "accepted"
            yield Effect(kind, name, j.metric, j.ratio, j.causes, j.accepted or "")


def _subject(effect: Effect) -> tuple[str, ...]:
    if not effect.causes:
        return "unknown", effect.metric, effect.case.partition(".")[0]
    first = effect.causes[0]
    if first.kind == "environment" and effect.outcome != "environment":  # It explains nothing.
        return "unknown", effect.metric, effect.case.partition(".")[0]
    if first.kind == "host":  # Only a large delay shows where it is, and the rest are of its kind.
        return ("host",)
    return (first.subject,) if first.subject else (first.kind,)


def finding(effects: list[Effect]) -> Finding:
    effects = sorted(effects, key=_size, reverse=True)
    by_metric = defaultdict(list)
    for effect in effects:
        by_metric[effect.metric].append(effect)
    cases = list(dict.fromkeys(effect.case for effect in effects))
    suites = list(dict.fromkeys(map(_suite, cases)))
    if len(suites) > _MOST_SUITES:
        suites[_MOST_SUITES - 1 :] = [f"{len(suites) - _MOST_SUITES + 1} more suites"]
    where = cases[0] if len(cases) == 1 else f"{len(cases)} cases of {', '.join(suites)}"
    changes = "; ".join(_range(metric, own) for metric, own in by_metric.items() if metric)
    # Each metric is explained by the case that shows the most, and each subject once.
    texts: dict[str, str] = {}
    shown = [cause for own in by_metric.values() for cause in min(own, key=_vagueness).causes]
    leading = [c for effect in effects for c in effect.causes[:1] if c.kind in OF_A_KERNEL]
    for cause in shown + leading:
        texts.setdefault(cause.subject or cause.kind, cause.text)
    note = effects[0].note
    if first := effects[0].first_ratio:
        note = f"{note} It was {units.percent(first)}, and is partly undone.".strip()
    return Finding(
        effects[0].outcome,
        f"{where}: {changes}" if changes else where,
        list(texts.values())[:_MOST_CAUSES],
        cases,
        [metric for metric in by_metric if metric],
        note,
    )


def _range(metric: str, effects: list[Effect]) -> str:
    ratios = sorted(effect.ratio for effect in effects if effect.ratio is not None)
    ends = dict.fromkeys(map(units.percent, ratios[:1] + ratios[-1:]))
    return f"{metric.replace('_', ' ')} {' to '.join(ends)}".strip()


def _size(effect: Effect) -> float:
    ratio = effect.ratio
    return 1 if ratio is None else max(ratio, 1 / ratio) if ratio > 0 else float("inf")


def _vagueness(effect: Effect) -> tuple[int, bool]:
    kinds = [KINDS.index(cause.kind) for cause in effect.causes if cause.kind in KINDS]
    return min(kinds, default=len(KINDS)), not any(cause.subject for cause in effect.causes)


def _suite(case: str) -> str:
    """A plain benchmark's name ends with its function's, and a case's with its class's."""
    return re.sub(r"\.(time|timeraw|mem|peakmem|track)_\w*$", "", case.partition("(")[0])
