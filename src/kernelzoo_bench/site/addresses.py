"""Links between the pages. Each holds all that it names, so that later results cannot change it."""

from urllib.parse import urlencode

from ..regression.history.alarms import Alarm
from . import names
from .ops import Op
from .views import View

_COMMITS = ("base", "head", "at")


def _link(page: str, **query: str | None) -> str:
    given = {k: names.short_hashes(v) if k in _COMMITS else v for k, v in query.items() if v}
    return f"{page}?{urlencode(given, errors='replace')}"


def op_link(view: View, op: Op, **query: str | None) -> str:
    return _link(f"ops/{names.slug(op.name)}.html", track=view.id, **query)


def case_link(view: View, case: str) -> str:
    """From the page of the case's own op."""
    return _link("", track=view.id, case=case)


def step_link(view: View, alarm: Alarm) -> str:
    """It leads to that case, metric and commit."""
    case, series = alarm.effect.case, alarm.series
    if case not in view.op_of:
        return _link("changes.html", track=view.id, q=alarm.commits[-1])
    of_a_case = series and view.track.trends[series].traits.get("kernel_case")
    figure = series.benchmark.rpartition(".")[2] if series and of_a_case else None
    return op_link(
        view, view.op_of[case], case=case, figure=figure, at=view.key_of(view.shown_at(alarm))
    )


def compare_link(view: View, base: str | None, head: str, **query: str) -> str | None:
    """Return None unless both commits have results. Without a `base`, it is the run before."""
    base = base or view.run_before.get(head)
    measured = base in view.result_of and head in view.result_of
    return _link("compare.html", track=view.id, base=base, head=head, **query) if measured else None


def alarm_comparison(view: View, alarm: Alarm) -> str | None:
    if (
        alarm.change
        and (before := alarm.change.last_before)
        and view.key_of(before) != before.commit
    ):
        head = view.key_of(view.shown_at(alarm))
        return _link("compare.html", track=view.id, base=view.key_of(before), head=head)
    return compare_link(view, alarm.good, view.shown_at(alarm).commit) if alarm.good else None
