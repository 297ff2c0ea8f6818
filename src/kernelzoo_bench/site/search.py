"""The words by which the pages' filters find something, beyond those that it shows."""

from collections.abc import Iterable, Iterator

from ..regression.history.alarms import Incident
from ..schema import derive
from .names import short_hashes
from .ops import Op, Row
from .views import View

_MOST_COMMITS = 100


def _joined(texts: Iterable[str]) -> str:
    """A filter looks for each of its words alone, so no word is needed twice."""
    return short_hashes(" ".join(dict.fromkeys(word for text in texts for word in text.split())))


def _of_row(view: View, op: Op, row: Row) -> Iterator[str]:
    yield from (row.name, op.called)
    if measurement := view.measurements.get(row.name):
        yield from derive.peers(measurement)
    if row.name in view.traces:
        yield from (kernel.name[:80] for kernel in view.traces[row.name][1])


def row_words(view: View, op: Op, row: Row) -> str:
    return _joined(_of_row(view, op, row))


def case_words(view: View, op: Op, row: Row) -> str:
    """For the op's own page, whose rows have the case's name already."""
    return _joined(
        text for text in (*_of_row(view, op, row), row.newest.commit) if text != row.name
    )


def op_words(view: View, op: Op) -> str:
    commits = (result.commit for result in view.newest_results(op))
    return _joined(
        [op.name, *commits, *(t for r in op.rows.values() for t in _of_row(view, op, r))]
    )


def incident_words(view: View, incident: Incident) -> str:
    texts = [*incident.span.commits[-_MOST_COMMITS:], incident.lead.good or ""]
    for alarm in incident.alarms:
        case = alarm.effect.case
        texts += [case, *(cause.subject[:80] for cause in alarm.effect.causes)]
        texts += _of_row(view, op, op.rows[case]) if (op := view.op_of.get(case)) else []
    return _joined(texts)
