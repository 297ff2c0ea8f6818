"""Each metric's samples, derived from a measurement. An empty list means that it has none."""

from itertools import chain
from statistics import median

from .records import EAGER, OURS, UNCHECKED, Measurement


def is_sound(measurement: Measurement) -> bool:
    """Whether every metric here can be derived from it, as from any that a run wrote."""
    timings = measurement.timings
    needed = {OURS} if measurement.caveat == UNCHECKED else {OURS, EAGER}
    if measurement.status != "ok" or not needed <= timings.keys():
        return measurement.status != "ok"
    hosts = [timings[OURS].host_seconds, measurement.native_call_seconds]
    if EAGER in timings and timings[EAGER].host_seconds:
        hosts.append(timings[EAGER].host_seconds)
    latencies = [timing.latency_seconds for timing in timings.values()]
    lone = [lone_latency(measurement), *filter(None, (t.lone_seconds for t in timings.values()))]
    paired = all(len({*map(len, own)}) == 1 for own in (hosts, latencies, lone))
    times = chain(*hosts, *latencies, *lone, filter(None, [measurement.floor_seconds]))
    counts = (measurement.bytes_moved, measurement.flops, measurement.tokens)
    sizes = chain(counts, (timing.peak_bytes for timing in timings.values()))
    plausible = all(1e-30 < own < 1e30 for own in times) and all(0 <= own < 1e30 for own in sizes)
    return paired and bool(latencies[0]) and plausible


def latency(measurement: Measurement) -> list[float]:
    return measurement.timings[OURS].latency_seconds


def lone_latency(measurement: Measurement) -> list[float]:
    return measurement.timings[OURS].lone_seconds


def fastest_lone_peer(measurement: Measurement) -> str | None:
    times = {peer: measurement.timings[peer].lone_seconds for peer in peers(measurement)}
    return min(filter(times.get, times), key=lambda peer: median(times[peer]), default=None)


def lone_speedup_vs_peer(measurement: Measurement) -> list[float]:
    peer = fastest_lone_peer(measurement)
    return (
        _ratios(measurement.timings[peer].lone_seconds, lone_latency(measurement)) if peer else []
    )


def token_rate(measurement: Measurement) -> list[float]:
    tokens = measurement.tokens
    return [tokens / seconds for seconds in latency(measurement)] if tokens else []


def host_cost(measurement: Measurement) -> list[float]:
    return measurement.timings[OURS].host_seconds


def native_calls(measurement: Measurement) -> list[float]:
    """Return the host cost as a multiple of `Tensor.add_`'s."""
    return _ratios(host_cost(measurement), measurement.native_call_seconds)


def host_speedup(measurement: Measurement) -> list[float]:
    eager = measurement.timings.get(EAGER)
    return (
        _ratios(eager.host_seconds, host_cost(measurement)) if eager and eager.host_seconds else []
    )


def peak_memory(measurement: Measurement) -> list[float]:
    return [measurement.timings[OURS].peak_bytes]


def error(measurement: Measurement) -> list[float]:
    return [] if measurement.caveat == UNCHECKED else [measurement.timings[OURS].error]


def speedup(measurement: Measurement, over: str = EAGER) -> list[float]:
    """Pair the samples round by round, so that a drifting clock cancels."""
    other = measurement.timings.get(over)
    return _ratios(other.latency_seconds, latency(measurement)) if other else []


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


def _ratios(above: list[float], below: list[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]
