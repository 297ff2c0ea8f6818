"""The figures that are tracked, derived from a measurement. An empty list means there is none."""

from itertools import chain
from statistics import median

from .records import EAGER, OURS, CardState, Conditions, Measurement

# Any load at all before a run starts is someone else's; a few percent is a desktop's own drawing.
_BUSY_PERCENT = 5


def is_sound(measurement: Measurement) -> bool:
    """Whether every figure here can be derived from it, as from any that a run wrote."""
    timings = measurement.timings
    if measurement.status != "ok" or not {OURS, EAGER} <= timings.keys():
        return measurement.status != "ok"
    hosts = [timings[OURS].host_seconds, measurement.native_call_seconds]
    hosts += [timings[EAGER].host_seconds] * bool(timings[EAGER].host_seconds)
    latencies = [timing.latency_seconds for timing in timings.values()]
    paired = all(len({*map(len, own)}) == 1 for own in (hosts, latencies))
    times = chain(*hosts, *latencies, filter(None, [measurement.floor_seconds]))
    counts = (measurement.bytes_moved, measurement.flops, measurement.tokens)
    sizes = chain(counts, (timing.peak_bytes for timing in timings.values()))
    plausible = all(1e-30 < own < 1e30 for own in times) and all(0 <= own < 1e30 for own in sizes)
    return paired and bool(latencies[0]) and plausible


def latency(measurement: Measurement) -> list[float]:
    return measurement.timings[OURS].latency_seconds


def token_rate(measurement: Measurement) -> list[float]:
    tokens = measurement.tokens
    return [tokens / seconds for seconds in latency(measurement)] if tokens else []


def host_cost(measurement: Measurement) -> list[float]:
    return measurement.timings[OURS].host_seconds


def native_calls(measurement: Measurement) -> list[float]:
    """Return the host cost as a multiple of `Tensor.add_`'s."""
    return _ratios(host_cost(measurement), measurement.native_call_seconds)


def host_speedup(measurement: Measurement) -> list[float]:
    eager = measurement.timings[EAGER].host_seconds
    return _ratios(eager, host_cost(measurement)) if eager else []


def peak_memory(measurement: Measurement) -> list[float]:
    return [measurement.timings[OURS].peak_bytes]


def error(measurement: Measurement) -> list[float]:
    return [measurement.timings[OURS].error]


def speedup(measurement: Measurement, over: str = EAGER) -> list[float]:
    """Pair the samples round by round, so that a drifting clock cancels."""
    return _ratios(measurement.timings[over].latency_seconds, latency(measurement))


def peers(measurement: Measurement) -> list[str]:
    return [name for name in measurement.timings if name not in (OURS, EAGER)]


def fastest_peer(measurement: Measurement) -> str | None:
    timings = measurement.timings
    return min(peers(measurement), key=lambda p: median(timings[p].latency_seconds), default=None)


def speedup_vs_peer(measurement: Measurement) -> list[float]:
    peer = fastest_peer(measurement)
    return [] if peer is None else speedup(measurement, peer)


def ceiling_share(measurement: Measurement) -> list[float]:
    floor = measurement.floor_seconds
    return [] if floor is None else [100 * floor / seconds for seconds in latency(measurement)]


def busy(card: CardState) -> str | None:
    """Say who else is on a card that we are not using."""
    if card.other_processes:
        return f"{card.other_processes} other process(es) are using it"
    loaded = (card.utilization_percent or 0) > _BUSY_PERCENT
    return f"it is at {card.utilization_percent}%" if loaded else None


def doubts(conditions: Conditions, measurements: list[Measurement]) -> list[str]:
    """Return the reasons to distrust a run's timings."""
    found = []
    before = conditions.card
    during = [m.card for m in measurements if m.card]
    others = max((card.other_processes or 0 for card in [before, *during] if card), default=0)
    if others:
        found.append(f"The card is busy: {others} other process(es) are using it.")
    elif before and busy(before):
        found.append(f"The card is busy: it was at {before.utilization_percent}% before the run.")
    if throttled := [card.throttling for card in during if card.throttling]:
        reasons = ", ".join(sorted({reason for reasons in throttled for reason in reasons}))
        found.append(f"The card throttled ({reasons}) in {len(throttled)} case(s).")
    if unsteady := sum(not m.steady for m in measurements):
        found.append(f"Timings were still drifting after the warm-up in {unsteady} case(s).")
    return found


def _ratios(above: list[float], below: list[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]
