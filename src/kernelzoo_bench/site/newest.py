"""Each case's newest measurement, beside the fastest peer that is known for it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from statistics import median

from ..regression.history.tracks import Track
from ..schema import derive
from ..schema.records import OURS, Measurement, PeerTurns
from ..store.journal import Journal
from ..store.results import Result
from .ops import Op, Row


def newest_measurements(track: Track, ops: Iterable[Op]) -> dict[str, Measurement]:
    rows = [row for op in ops for row in op.rows.values()]
    found = _whole({row.name: row.measured for row in rows if row.measured})
    rivals = {row.name: run for row in rows if (run := _with_a_faster_peer(track, row))}
    for name, earlier in _whole(rivals).items():
        now, run = found[name], rivals[name]
        turns = derive.turns_with(earlier, derive.fastest_peer(earlier))
        timings = {n: timing for n, timing in turns.items() if n == OURS or n not in now.timings}
        commit = earlier.peers_from or run.journal.copied_from(name) or run.commit[:8]
        absent = {peer: why for peer, why in now.absent_peers.items() if peer not in timings}
        found[name] = replace(now, peer_turns=PeerTurns(commit, timings), absent_peers=absent)
    return found


def _with_a_faster_peer(track: Track, row: Row) -> Result | None:
    """A run without the fastest peer must not pass for a gain. This stops at the last step."""
    now = row.measured and row.measured.journal.cases[row.name]
    if not (now and now.status == "ok" and row.main):
        return None
    staircase = track.staircases[row.main.key]
    start = max((n for n, step in enumerate(staircase.steps, 1) if step.moved), default=0)
    found, least, seen = None, _lead(now), {*derive.peers(now)}
    for run in reversed([run for level in staircase.levels[start:] for run in level.results]):
        earlier = run.journal.cases.get(row.name)
        if earlier and {*derive.peers(earlier)} - seen and derive.is_sound(earlier):
            if derive.fastest_peer(earlier) not in seen and _lead(earlier) < least:
                found, least = run, _lead(earlier)
            seen |= {*derive.peers(earlier)}  # Only a peer's newest turns count.
    return found


def _lead(measurement: Measurement) -> float:
    return median(derive.speedup_vs_peer(measurement) or [float("inf")])


def _whole(runs: Mapping[str, Result]) -> dict[str, Measurement]:
    """Return each case with all of its samples, since ratios are taken round by round."""
    wanted: dict[Result, list[str]] = defaultdict(list)
    for name, run in runs.items():
        wanted[run].append(name)
    found: dict[str, Measurement] = {}
    for run, names in wanted.items():
        cases = Journal.beside(run.path).read().cases
        for name in names:
            whole = name in cases and derive.is_sound(cases[name])
            found[name] = cases[name] if whole else run.journal.cases[name]
    return found
