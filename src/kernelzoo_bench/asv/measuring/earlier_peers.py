"""The peers' last turns on this card stand for as long as ours stays as fast as it was in them.

A ratio is always of two times from the same rounds. Nothing is divided by an older time.
"""

import math
from collections import defaultdict
from dataclasses import replace
from itertools import islice
from statistics import median

from ...measure import peer_choice
from ...schema import derive
from ...schema.metrics import OTHER_TIMES, latency_metric
from ...schema.records import EAGER, OURS, CaseId, Conditions, Measurement, PeerTurns
from ...stats.spread import log_spread
from ...store.journal import Journal

# Each commit passes on the turns that it used, so the last few have all that are of use.
_MOST_JOURNALS = 8


class EarlierPeers:
    def __init__(self, journal: Journal, now: Conditions) -> None:
        self._found: dict[str, list[Measurement]] = defaultdict(list)
        if not (now.card_id and now.libraries_digest) or peer_choice.choice() != "usual":
            return
        for other in islice(journal.kin(mentioning=now.card_id), _MOST_JOURNALS):
            contents = other.read()
            for name, run in contents.measured_under.items():
                own = contents.cases[name]
                usable = (
                    _setting(run) == _setting(now) and derive.is_sound(own) and not own.disturbed
                )
                if usable and derive.peers(own):
                    timings = {n: timing for n, timing in own.timings.items() if n != EAGER}
                    turns = own.peer_turns or PeerTurns("", timings)
                    turns = replace(turns, commit=turns.commit or run.copied_from or other.commit)
                    self._found[name].append(replace(own, peer_turns=turns))

    def has(self, case: CaseId) -> bool:
        return any(own.case == case for own in self._found[str(case)])

    def added_to(self, now: Measurement) -> Measurement | None:
        """`now` had no peers. Return None if ours has moved, so that they have to run again."""
        for own in self._found[str(now.case)]:
            if own.case == now.case and own.peer_turns and _as_fast(now, own.peer_turns):
                return replace(now, peer_turns=own.peer_turns, absent_peers=own.absent_peers)
        return None


def _setting(run: Conditions) -> tuple[object, ...]:
    code = run.benchmarks_digest, run.libraries_digest
    return run.card_id, run.driver, run.power_limit_watts, code


def _as_fast(now: Measurement, turns: PeerTurns) -> bool:
    """Whether each time that a speedup is of has stayed within the noise of one card."""
    metrics = [latency_metric(False, now.wall_clock), *(m for m in OTHER_TIMES if not m.host_clock)]
    sides = turns.alone or turns.timings[OURS], now.timings[OURS]
    for metric in metrics:
        old, new = (getattr(timing, str(metric.key)) for timing in sides)
        if old and new:
            spread = metric.spread_weight * max(map(log_spread, (old, new)))
            margin = math.hypot(math.log1p(metric.repeats_within[0]), spread)
            if abs(math.log(median(new) / median(old))) > margin:
                return False
    return True
