"""Say whose figures a commit shows, where they are not all its own."""

from collections import Counter
from collections.abc import Iterable, Iterator

from ..schema.records import Measurement
from ..schema.units import counted
from ..store.journal import Contents

_MOST_NAMED = 3


def copies(commit: str, journal: Contents, cases: Iterable[str]) -> Iterator[str]:
    for origin, count in Counter(filter(None, map(journal.copied_from, cases))).items():
        yield (
            f"{commit[:8]} has the same package as {origin}, and shows its figures for "
            f"{counted(count, 'case')}."
        )


def earlier_peers(measurements: Iterable[Measurement], at: str = "") -> Iterator[str]:
    """`at` is the commit of the measurements, where that needs saying."""
    if turns := Counter(m.peers_from for m in measurements if m.peers_from):
        named = [origin for origin, _ in turns.most_common(_MOST_NAMED)]
        where = ", ".join(named) + " and others" * (len(turns) > _MOST_NAMED)
        which = counted(turns.total(), "case") + f" at {at[:8]}" * bool(at)
        yield f"For {which}, the speedup over the fastest peer is from {where}."
