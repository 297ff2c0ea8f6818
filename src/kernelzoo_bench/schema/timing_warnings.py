"""Reasons to distrust a run."""

from collections import defaultdict
from collections.abc import Iterable

from .records import CardState, Conditions, Measurement

# Any load at all before a run starts is someone else's; a few percent is a desktop's own drawing.
_BUSY_PERCENT = 5


def other_users(card: CardState) -> str | None:
    """Say who else is on a card that we are not using."""
    if card.other_processes:
        return f"{card.other_processes} other process(es) are using it"
    loaded = (card.utilization_percent or 0) > _BUSY_PERCENT
    return f"it is at {card.utilization_percent}%" if loaded else None


def caveats(measurements: Iterable[Measurement]) -> list[str]:
    """Name the cases whose results are not held to the usual standard."""
    found = defaultdict(list)
    for measurement in measurements:
        if measurement.caveat:
            found[measurement.caveat].append(str(measurement.case))
    return [
        f"Caveat: {text} [{names[0] if len(names) == 1 else f'{len(names)} cases'}]"
        for text, names in found.items()
    ]


def run_warnings(conditions: Conditions, measurements: list[Measurement]) -> list[str]:
    """Return the reasons to distrust a run's timings."""
    found = []
    before = conditions.card
    during = [m.card for m in measurements if m.card]
    others = max((card.other_processes or 0 for card in [before, *during] if card), default=0)
    if others:
        found.append(f"The card is busy: {others} other process(es) are using it.")
    elif before and other_users(before):
        found.append(f"The card is busy: it was at {before.utilization_percent}% before the run.")
    if throttled := [card.throttling for card in during if card.throttling]:
        reasons = ", ".join(sorted({reason for reasons in throttled for reason in reasons}))
        found.append(f"The card throttled ({reasons}) in {len(throttled)} case(s).")
    if unsteady := sum(not m.steady for m in measurements):
        found.append(f"Timings were still drifting after the warm-up in {unsteady} case(s).")
    return found
