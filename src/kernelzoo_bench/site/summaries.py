"""The newest results of some cases, summed up against the peers and the hardware's ceiling."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import geometric_mean, median

from ..schema import derive
from ..schema.records import Measurement


@dataclass(frozen=True)
class Spread:
    mean: float
    """Geometric."""
    least: float
    most: float


@dataclass(frozen=True)
class Summary:
    cases: int
    broken: int
    over_peer: Spread | None
    over_eager: Spread | None
    ceiling_percent: Spread | None
    fastest_peers: list[str]


def summarise(measurements: list[Measurement]) -> Summary:
    timed = [m for m in measurements if m.status == "ok"]
    # Where only some cases have peers, the others are variants that explain those.
    contested = [m for m in timed if derive.peers(m)] or timed
    fastest = [peer for m in contested if (peer := derive.fastest_peer(m))]
    return Summary(
        cases=len(timed),
        broken=sum(m.status in ("wrong", "failed") for m in measurements),
        over_peer=_spread(derive.speedup_vs_peer, contested),
        over_eager=_spread(derive.speedup, contested),
        ceiling_percent=_spread(derive.ceiling_share, contested),
        fastest_peers=sorted(dict.fromkeys(fastest), key=fastest.count, reverse=True),
    )


def _spread(
    metric: Callable[[Measurement], list[float]], cases: list[Measurement]
) -> Spread | None:
    values = [value for m in cases if (samples := metric(m)) and (value := median(samples)) > 0]
    return Spread(geometric_mean(values), min(values), max(values)) if values else None
