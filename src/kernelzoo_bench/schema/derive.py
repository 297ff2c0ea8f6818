"""Each metric's samples, derived from a measurement. An empty list means that it has none."""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain, cycle
from statistics import median

from .records import EAGER, OURS, UNCHECKED, Measurement, Timing


def is_sound(measurement: Measurement) -> bool:
    """Whether every metric here can be derived from it, as from any that a run wrote."""
    timings = measurement.timings
    needed = {OURS} if measurement.caveat == UNCHECKED else {OURS, EAGER}
    if measurement.status != "ok" or not needed <= timings.keys():
        return measurement.status != "ok"
    hosts = [timings[OURS].host_seconds, measurement.native_call_seconds]
    if EAGER in timings and timings[EAGER].host_seconds:
        hosts.append(timings[EAGER].host_seconds)
    counts = (measurement.bytes_moved, measurement.flops, measurement.tokens)
    turns = measurement.peer_turns
    return (
        len({*map(len, hosts)}) == 1
        and _plausible(chain(*hosts, filter(None, [measurement.floor_seconds])), counts)
        and _sound_turns(timings)
        and (not turns or _sound_turns(turns.timings))
        and not (turns and turns.alone and not _sound_turns({OURS: turns.alone}))
    )


def _sound_turns(timings: Mapping[str, Timing]) -> bool:
    if OURS not in timings or not all(own.latency_seconds for own in timings.values()):
        return False
    ours, every = timings[OURS], timings.values()
    return all(
        (own.looped or len(own.latency_seconds) == len(ours.latency_seconds))
        and len(own.lone_seconds) in (0, len(ours.lone_seconds))
        and _plausible(own.latency_seconds + own.lone_seconds, [own.peak_bytes])
        for own in every
    )


def _plausible(times: Iterable[float], sizes: Iterable[int]) -> bool:
    return all(1e-30 < own < 1e30 for own in times) and all(0 <= own < 1e30 for own in sizes)


def turns_with(measurement: Measurement, name: str | None) -> Mapping[str, Timing]:
    """Return the timings of the rounds that `name` took part in, ours among them."""
    earlier = measurement.peer_turns
    return earlier.timings if earlier and name not in measurement.timings else measurement.timings


def all_timings(measurement: Measurement) -> dict[str, Timing]:
    """Its own, and those of the peers that had turns apart from them."""
    own = measurement.timings
    return own | {name: turns_with(measurement, name)[name] for name in peers(measurement)}


def latency(measurement: Measurement) -> list[float]:
    return measurement.timings[OURS].latency_seconds


def lone_latency(measurement: Measurement) -> list[float]:
    return measurement.timings[OURS].lone_seconds


def fastest_lone_peer(measurement: Measurement) -> str | None:
    return _fastest(measurement, lambda timing: timing.lone_seconds)


def lone_speedup_vs_peer(measurement: Measurement) -> list[float]:
    peer = fastest_lone_peer(measurement)
    turns = turns_with(measurement, peer)
    return _ratios(turns[peer].lone_seconds, turns[OURS].lone_seconds) if peer else []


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
    """Pair the samples round by round, so that a drifting clock cancels.

    What is timed in a loop of its own has fewer samples, and they are used again.
    """
    turns = turns_with(measurement, over)
    if over not in turns:
        return []
    pairs = zip(cycle(turns[over].latency_seconds), turns[OURS].latency_seconds)
    return [theirs / ours for theirs, ours in pairs]


def peers(measurement: Measurement) -> list[str]:
    earlier = measurement.peer_turns.timings if measurement.peer_turns else {}
    return [name for name in measurement.timings | earlier if name not in (OURS, EAGER)]


def fastest_peer(measurement: Measurement) -> str | None:
    return _fastest(measurement, lambda timing: timing.latency_seconds)


def _fastest(measurement: Measurement, samples: Callable[[Timing], list[float]]) -> str | None:
    """Each peer is held against ours in its own turns, which may have been on another day."""
    leads = {
        peer: median(own) / median(samples(turns[OURS]))
        for peer in peers(measurement)
        if (own := samples((turns := turns_with(measurement, peer))[peer]))
    }
    return min(leads, key=leads.__getitem__, default=None)


def speedup_vs_peer(measurement: Measurement) -> list[float]:
    peer = fastest_peer(measurement)
    return [] if peer is None else speedup(measurement, peer)


def ceiling_share(measurement: Measurement) -> list[float]:
    floor = measurement.floor_seconds
    return [] if floor is None else [100 * floor / seconds for seconds in latency(measurement)]


def _ratios(above: list[float], below: list[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]
