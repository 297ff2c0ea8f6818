"""A history as terminal text, Markdown or JSON: what stands, worst first, or else every step."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from ..regression.history.alarms import Alarm, Incident, worst_first
from ..regression.history.query import HistoryReport, TrackReport
from ..schema.units import counted
from ..store.jsonl import FORMAT
from . import markup
from .check import strict_json

_MOST_LINES = 70
_MOST_FINDINGS_OF_A_RANGE = 3
_MOST_NOTES = 5


@dataclass(frozen=True)
class _Chapter:
    """The findings that one range of commits brought on one machine."""

    report: TrackReport
    incidents: list[Incident]
    left_out: int = 0

    @property
    def place(self) -> str:
        return f"{self.report.track.machine} ({self.report.track.environment})"

    @property
    def heading(self) -> list[str]:
        first = self.incidents[0]
        lines = markup.span_lines(first.span, self.report.track.branch)
        basis = markup.basis(first.lead)
        return [f"{lines[0].rstrip('.')}. {basis}"] if len(lines) == 1 else [*lines, basis]


def render(report: HistoryReport, kind: str, full: bool) -> str:
    if kind == "json":
        return _as_json(report)
    chapters, notes = (list(_every_step(report)), report.notes) if full else _what_stands(report)
    if kind == "markdown":
        blocks = [f"## {markup.escape(report.summary)}", *map(markup.escape, notes)]
        for chapter in chapters:
            first, *rest = map(markup.escape, chapter.heading)
            blocks += [f"### {markup.escape(chapter.place)}: {first}", *rest]
            blocks.append("\n".join(markup.markdown_finding(i.finding) for i in chapter.incidents))
        return "\n\n".join(blocks)
    blocks, place = [report.summary], ""
    for chapter in chapters:
        if chapter.place != place:
            blocks.append(f"On {(place := chapter.place)}")
        blocks.append(_plain(chapter))
    return markup.fitted("\n\n".join([*blocks, *filter(None, ["\n".join(notes)])]))


def _plain(chapter: _Chapter) -> str:
    found = [markup.plain_finding(incident.finding) for incident in chapter.incidents]
    more = [f"and {counted(chapter.left_out, 'smaller finding')}"] * bool(chapter.left_out)
    return "\n".join([*chapter.heading, *found, *more])


def _by_range(incidents: list[Incident]) -> list[list[Incident]]:
    groups: dict[object, list[Incident]] = {}
    for incident in incidents:
        groups.setdefault((incident.span.commits, incident.lead.evidence), []).append(incident)
    return list(groups.values())


def _every_step(report: HistoryReport) -> Iterator[_Chapter]:
    for own in report.tracks:
        yield from (_Chapter(own, group) for group in reversed(_by_range(own.incidents)))


def _is_news(incident: Incident) -> bool:
    """What an upgrade did fails nothing, since no commit can be blamed, but is shown."""
    return incident.stands or incident.finding.outcome == "upgrade"


def _what_stands(report: HistoryReport) -> tuple[list[_Chapter], list[str]]:
    every = [
        _Chapter(own, group[:_MOST_FINDINGS_OF_A_RANGE], len(group[_MOST_FINDINGS_OF_A_RANGE:]))
        for own in report.tracks
        for group in _by_range(worst_first(i for i in own.incidents if _is_news(i)))
    ]
    every.sort(
        key=lambda c: (c.incidents[0].finding.outcome != "failing", -c.incidents[0].lead.weight)
    )
    shown, lines = list[_Chapter](), 0
    for chapter in every:
        lines += markup.fitted(_plain(chapter)).count("\n") + 2
        if shown and lines > _MOST_LINES:
            break
        shown.append(chapter)
    shown.sort(key=lambda c: next(n for n, first in enumerate(every) if first.report is c.report))
    notes = [] if report.exit_code == 1 else ["No regression or failure stands."]
    if len(shown) < len(every):
        notes.append(f"{len(every) - len(shown)} more commits or ranges have smaller regressions.")
    rest = Counter(
        i.finding.outcome for own in report.tracks for i in own.incidents if not _is_news(i)
    )
    if rest:
        tally = ", ".join(f"{count} {outcome}" for outcome, count in rest.most_common())
        notes.append(f"Findings that do not stand: {tally}.")
    notes += [f"{t.track.machine}: {t.track.retired}" for t in report.tracks if t.track.retired][
        :_MOST_NOTES
    ]
    notes += report.notes[:_MOST_NOTES]
    if len(report.notes) > _MOST_NOTES:
        notes.append(f"{counted(len(report.notes) - _MOST_NOTES, 'more note')}.")
    cut = rest or len(shown) < len(every) or len(report.notes) > _MOST_NOTES
    if cut or any(chapter.left_out for chapter in shown):
        notes.append("--full lists everything.")
    return shown, notes


def _as_json(report: HistoryReport) -> str:
    changes = [_stored(alarm, own) for own in report.tracks for alarm in own.alarms]
    verdict = {"exit_code": report.exit_code, "summary": report.summary, "notes": report.notes}
    return strict_json({"format": FORMAT, **verdict, "changes": changes})


def _stored(alarm: Alarm, report: TrackReport) -> dict[str, Any]:
    effect, change, track = alarm.effect, alarm.change, report.track
    return {
        "subject": effect.case,
        "figure": effect.metric,
        "outcome": effect.outcome,
        "stands": alarm.stands,
        "machine": track.machine,
        "environment": change.first_after.environment if change else track.environment,
        "last_before": alarm.good,
        "first_after": alarm.commits[-1],
        "commits": alarm.commits,
        "suspects": track.branch.span(alarm.commits).suspects,
        "newest": alarm.evidence == "newest",
        **{name: change and getattr(change, name) for name in ("before", "after", "noise")},
        "ratio": effect.ratio,
        "first_ratio": effect.first_ratio or effect.ratio,
        "causes": [asdict(cause) for cause in effect.causes],
        "note": effect.note,
    }
