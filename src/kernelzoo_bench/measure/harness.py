"""Measure one case: judge every implementation, then time the right ones side by side."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..case import Case, Draw, Function, Repacked, Unavailable
from ..schema.effort import Effort
from ..schema.records import EAGER, OURS, CaseId, Measurement, PeerTurns
from ..workers.failures import summary
from . import ceilings, peer_choice, timers
from .accuracy import USUAL_SLACK, NoOracle, Oracle, WrongResult
from .memory import peak_bytes
from .rotating_buffers import RotatingBuffers, copies_for
from .rounds import Implementation, time_in_turns
from .sizes import SMALL_FLOPS, input_bytes, traffic

# Eager PyTorch can be 30 times slower than ours. Its replay is cut to this many of ours, which
# leaves the card time to cool, or to these seconds, of which a graph's start is under 0.2%.
_EAGER_REPLAYS, _EAGER_SECONDS = 4, 0.004
# A peer may round differently and still count. This only keeps out one that computes another thing.
PEER_SLACK = 16
# A loop holds no outputs, so it has room for more inputs. It needs them to outlast its own start.
_LOOP_DEPTH = 12
_SPARSE_DEPTH = 4
_BEYOND_L2_BYTES = 256 << 20


def measure(
    case_id: CaseId,
    case: Case,
    device: torch.device,
    *,
    effort: Effort,
    without: Mapping[str, str] | None = None,
    announce: Callable[[str], None] = lambda stage: None,
) -> Measurement:
    """Measure `case`, leaving out the peers in `without`; `announce` hears what runs next."""
    announce(EAGER)
    has_ceiling = device.type == "cuda" and (case.bytes_moved or case.flops)
    floor = ceilings.floor_seconds(case, device) if has_ceiling else None
    inputs = case.inputs(Draw(device))
    oracle = _oracle(case, inputs)
    buffers = buffers_for(case, inputs, device)
    admit = partial(_admit, case, oracle, buffers, device)

    announce(OURS)
    try:
        implementations = {OURS: admit(case.ours, originals=inputs)}
    except WrongResult as error:
        timers.synchronize(device)  # A fault is the better explanation, if there was one.
        return Measurement(case_id, "wrong", str(error))
    announce(EAGER)
    if case.reference:  # A tolerance that is tighter than its own rounding is not for it.
        slack = USUAL_SLACK if case.tolerance is None else PEER_SLACK
        implementations[EAGER] = _shortened(
            admit(case.reference, slack=slack, waits=EAGER in case.waiting),
            implementations[OURS],
            buffers,
        )

    def admit_peer(name: str, function: Function) -> None:
        if isinstance(function, Repacked):  # Now, so that no timer sees it.
            for own in buffers.sets:
                function.packed(own)
        implementations[name] = admit(function, slack=PEER_SLACK, waits=name in case.waiting)

    timed = partial(time_in_turns, case, inputs, buffers, device, effort)
    # At the power limit ours differs by up to 3% with and without the peers. A history
    # would show that as a step, so its own rounds never have them.
    apart = effort.tracked and implementations[OURS].graph and case.flops > SMALL_FLOPS
    own = turns = None
    if apart:
        announce("the timers")
        own = timed(implementations)
    absent = admit_peers(case.peers, admit_peer, device, without, announce, case.tuning)
    announce("the timers")
    if not own:
        own = timed(implementations)
    elif implementations.keys() - own.timings.keys():
        # An eager baseline that waits takes no turns.
        rivals = {n: e for n, e in implementations.items() if n != EAGER or e.graph}
        timings = {n: timing for n, timing in timed(rivals).timings.items() if n != EAGER}
        turns = PeerTurns("", timings, alone=own.timings[OURS])
    return Measurement(
        case_id,
        "ok",
        timings=own.timings,
        peer_turns=turns,
        absent_peers=absent,
        bytes_moved=case.bytes_moved,
        flops=case.flops,
        floor_seconds=floor,
        native_call_seconds=own.native_call_seconds,
        steady=own.steady,
        wall_clock=case.loop and device.type == "cuda",
        tokens=case.tokens,
        caveat=case.caveat,
    )


def judge(case: Case, device: torch.device) -> tuple[float, int]:
    """Return the error and the peak bytes of ours, as `measure` would, or raise `WrongResult`."""
    inputs = case.inputs(Draw(device))
    oracle = _oracle(case, inputs)
    ours = _admit(case, oracle, RotatingBuffers(inputs, 2), device, case.ours, originals=inputs)
    return ours.error, ours.peak_bytes


def _oracle(case: Case, inputs: Sequence[Any]) -> Oracle | NoOracle:
    return (
        Oracle(case.runner(case.reference), inputs, case.tolerance)
        if case.reference
        else NoOracle()
    )


def buffers_for(case: Case, inputs: Sequence[Any], device: torch.device) -> RotatingBuffers:
    looping = case.loop and device.type == "cuda"
    held, moved = input_bytes(inputs), traffic(case, inputs)
    calls = copies_for(moved // (_LOOP_DEPTH if looping else 1), device)
    if held <= moved or case.overwrites:
        return RotatingBuffers(inputs, calls)
    # A call reads only part of its inputs, as with a few experts of many, and there may be no room
    # for a copy for each. Calls then go round fewer copies, but enough to outsize L2.
    least = _BEYOND_L2_BYTES // moved
    return RotatingBuffers(
        inputs, min(calls, max(least, copies_for(held // _SPARSE_DEPTH, device))), calls
    )


def admit_peers(
    loaders: Mapping[str, Callable[[], Function]],
    admit: Callable[[str, Function], None],
    device: torch.device,
    without: Mapping[str, str] | None,
    announce: Callable[[str], None],
    tuning: Collection[str] = (),
) -> dict[str, str]:
    """Load each peer and hand it to `admit`, which may raise. Return why the others are absent."""
    absent = peer_choice.left_out(loaders, tuning) | dict(without or {})
    for name, load in loaders.items():
        if name in (OURS, EAGER):
            raise ValueError(f"a peer is named {name!r}, which is reserved; rename it")
        if name in absent:
            continue
        announce(name)
        if device.type != "cuda":
            absent[name] = "peers are measured on a GPU only"
            continue
        try:
            admit(name, load())
        except Exception as error:
            torch.cuda.synchronize()  # Raises if the peer took the CUDA context with it.
            absent[name] = str(error) if isinstance(error, Unavailable) else summary(error)
    return absent


def _admit(
    case: Case,
    oracle: Oracle | NoOracle,
    buffers: RotatingBuffers,
    device: torch.device,
    function: Function,
    *,
    slack: float = USUAL_SLACK,
    originals: Sequence[Any] = (),
    waits: bool = False,
) -> Implementation:
    """Judge `function` on its first call, on a later one, and as the graph will replay it."""
    run, inputs = case.runner(function), buffers.sets[0]
    for _ in range(2):
        buffers.restore()
        error = oracle.judge(run(*inputs), slack)
    for position in _changed(originals, inputs):
        if position not in case.overwrites:
            raise WrongResult(f"input {position} was overwritten, and the case does not allow it")
    buffers.restore()
    peak = peak_bytes(lambda: run(*inputs), device)
    if device.type != "cuda" or case.loop or waits:
        return Implementation(run, None, error, peak)
    graph = timers.Graph(run, buffers)
    for outputs in graph.replayed_outputs():
        try:
            oracle.judge(outputs, slack)
        except WrongResult as wrong:
            raise WrongResult(f"when replayed from a CUDA graph, {wrong}") from None
    return Implementation(run, graph, error, peak)


def _shortened(
    eager: Implementation, ours: Implementation, buffers: RotatingBuffers
) -> Implementation:
    """Return `eager` with fewer calls in its graph, if its replay would take most of each round."""
    if not (eager.graph and ours.graph):
        return eager
    first = timers.device_times({OURS: ours.graph, EAGER: eager.graph}, 1)
    seconds = max(_EAGER_REPLAYS * len(buffers.sets) * first[OURS][0], _EAGER_SECONDS)
    # A power of two, so that nearly every run chooses the same.
    calls = 2 ** max(0, math.ceil(math.log2(seconds / first[EAGER][0])))
    if calls >= len(buffers.sets):
        return eager
    return replace(eager, graph=timers.Graph(eager.run, buffers, calls))


def _changed(originals: Sequence[Any], inputs: Sequence[Any]) -> Iterator[int]:
    for position, (before, after) in enumerate(zip(originals, inputs, strict=False)):
        if isinstance(before, Tensor) and not torch.equal(_bytes(before), _bytes(after)):
            yield position


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
