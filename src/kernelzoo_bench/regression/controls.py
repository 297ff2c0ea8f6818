"""How far a control moved: something that no commit changes, timed beside ours.

It is eager PyTorch, and for a host cost also `Tensor.add_`.
"""

import math
from collections.abc import Iterable
from statistics import median

from ..schema import derive
from ..schema.metrics import Kind
from ..schema.records import EAGER, OURS, Measurement


def control_changes(
    kind: Kind, before: Iterable[Measurement], after: Iterable[Measurement]
) -> list[float]:
    """Return the logarithm of after over before, for each control that both sides have."""
    old, new = (_controls(kind, side) for side in (before, after))
    return [math.log(new[name] / old[name]) for name in old if name in new]


def peers_effect(*sides: Measurement | None) -> float:
    """Return how far the peers move ours, if it was timed among them on one side only.

    At the power limit a kernel's clock depends on what runs between its turns. The other side
    has timed ours both ways.
    """
    measured = [side for side in sides if side]
    if not any(peer in side.timings for side in measured for peer in derive.peers(side)):
        return 0
    for turns in (side.peer_turns for side in measured):
        if turns and turns.alone:
            alone, among = turns.alone.latency_seconds, turns.timings[OURS].latency_seconds
            return abs(math.log(median(alone) / median(among)))
    return 0


def _controls(kind: Kind, measurements: Iterable[Measurement]) -> dict[str, float]:
    """Hosts that agree on `Tensor.add_` can differ threefold in a backward pass."""
    found: dict[str, list[float]] = {}
    for measurement in measurements:
        if eager := measurement.timings.get(EAGER):
            own = {EAGER: eager.latency_seconds}
            if kind == "host_time":
                own = {EAGER: eager.host_seconds, "native": measurement.native_call_seconds}
            elif kind == "device_time" and eager.looped:  # It times the host, not the card.
                own = {}
            for name, samples in own.items():
                if samples and (time := median(samples)) > 0:
                    found.setdefault(name, []).append(time)
    return {name: median(times) for name, times in found.items()}
