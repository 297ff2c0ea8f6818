"""The verdict on any two levels of a series, worked out here so that the pages only show it."""

from collections.abc import Iterable, Sequence

from ..regression.history.alarms import Alarm, overruled
from ..regression.history.staircase import Staircase
from ..regression.history.tracks import Track

LETTERS = {
    "slower": "s",
    "faster": "f",
    "unchanged": "u",
    "undecided": "?",
    "environment": "e",
    "accepted": "a",
    "upgrade": "g",
}
# The table grows with the square of this. An older level is judged only against its neighbours.
_MOST_LEVELS = 24
_NOT_JUDGED = "-"


def own_verdicts(staircase: Staircase, track: Track, alarms: Sequence[Alarm]) -> list[list[object]]:
    """For each level as head: the first level that it is judged against, and a letter for each."""
    levels, place = staircase.levels, track.branch.place
    first_recent = len(levels) - _MOST_LEVELS

    def letter(base: int, head: int) -> str:
        if base == head:
            return _NOT_JUDGED
        low, high = place[levels[base].results[-1].commit], place[levels[head].results[0].commit]
        between = [alarm for alarm in alarms if low < place[alarm.commits[-1]] <= high]
        return LETTERS[overruled(staircase.between_levels(base, head).outcome, between)[0]]

    rows: list[list[object]] = []
    for head in range(len(levels)):
        start = max(0, min(head - 1, first_recent))
        end = len(levels) if head >= first_recent else head + 2
        rows.append([start, "".join(letter(base, head) for base in range(start, end))])
    return rows


def verdicts_across(staircase: Staircase, other: Staircase) -> list[list[object]]:
    """The same, with the levels of another branch as base."""
    start, first_recent = (max(0, len(own.levels) - _MOST_LEVELS) for own in (other, staircase))

    def letters(head: int) -> Iterable[str]:
        for base in other.levels[start:] if head >= first_recent else ():
            yield LETTERS[staircase.scales.judge(base, staircase.levels[head]).outcome]

    return [[start, "".join(letters(head))] for head in range(len(staircase.levels))]
