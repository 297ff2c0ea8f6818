"""Why a metric changed, read from what ran before and after."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import zip_longest

from ..schema import units
from ..schema.comparisons import Cause
from ..schema.metrics import metric_named
from ..schema.traces import Binary, Kernel, Trace

# Most telling first.
OF_A_KERNEL = ("wgmma", "spill", "tiles", "code", "grid", "argument")
KINDS = ("upgrade", "launch", *OF_A_KERNEL, "buffer", "host", "environment", "machine", "same")
_HARMFUL_CODE = ("wgmma", "spill")
_MOST_TILES = 4
_LONGEST_NAME = 60
_KERNEL_NAMES = {r"(?i)memcpy|copy": "a copy", r"(?i)memset|FillFunctor": "a fill"}


MACHINE = Cause("machine", "", "the baseline moved too: suspect the machine")


def explain(
    metric: str,
    base: Trace | None,
    head: Trace | None,
    *,
    before: float = 0,
    after: float = 0,
    control_moved: bool | None = None,
) -> list[Cause]:
    """Return the likeliest cause first. `control_moved` is None where none was timed."""
    if not (base and head and base.status == head.status == "ok"):
        return [MACHINE] if control_moved else []
    kind = metric_named(metric).kind
    if base.compiled_for and kind in ("cpu_time", "memory", "accuracy"):
        return [MACHINE] if control_moved else []  # The kernels are not what ran.
    launches, code = _launch_changes(base, head), _code_changes(base, head)
    delay = [_host_delay(base, head, before, after, on_cpu=kind == "cpu_time")]
    match kind:
        case "memory":
            return [*launches, *_buffer_changes(base, head, after > before)]
        case "host_time" if not launches and base.buffers != head.buffers:
            return _buffer_changes(base, head, (head.buffers or 0) > (base.buffers or 0)) + delay
        case "host_time" | "cpu_time":
            return launches or ([MACHINE] if control_moved else delay)
        case "wall_time" if delay[0].subject and not launches:
            return delay + code
        case "device_time" | "wall_time":
            return launches + code or [_sameness(base, head, after > before, control_moved)]
        case _:
            return launches + code


def kernel_changes(base: Trace | None, head: Trace | None) -> list[Cause]:
    """Return every difference in the launches and their code, whatever it did to the metrics."""
    if not (base and head and base.status == head.status == "ok"):
        return []
    return _launch_changes(base, head) + _code_changes(base, head)


def upgrades(before: Mapping[str, object], after: Mapping[str, object]) -> str:
    """Name the versions that differ."""
    changed = (name for name in after if before.get(name) and after[name] not in (before[name], ""))
    return ", ".join(f"{name} {before[name]} → {after[name]}" for name in changed)


def _code_changes(base: Trace, head: Trace) -> list[Cause]:
    """Return one cause for each kernel that differs, the one whose time moved most first."""
    found = []
    for old, new in _matched(base, head):
        if differences := list(_differences(old, new)):
            kind = min((kind for kind, _ in differences), key=KINDS.index)
            moved = (new.seconds or 0) - (old.seconds or 0)
            share = ""
            if old.seconds and new.seconds and len(head.kernels) > 1:
                share = f" {units.percent(new.seconds / old.seconds)}"
            text = f"{_called(new)}{share}: {', '.join(text for _, text in differences)}"
            found.append((-abs(moved), KINDS.index(kind), Cause(kind, new.name, text)))
    return [cause for *_, cause in sorted(found, key=lambda entry: entry[:2])]


def _lost_wgmma(base: Trace, head: Trace) -> list[Cause]:
    """For a case that moved from one kernel to another, which no kernel's own change shows."""
    old, new = (any(k.binary and k.binary.wgmma for k in t.kernels) for t in (base, head))
    return [Cause("wgmma", "", "no kernel uses wgmma any more")] if old and not new else []


def _new_spills(base: Trace, head: Trace) -> list[Cause]:
    """For kernels that base does not have."""
    known = {kernel.name for kernel in base.kernels}
    return [
        Cause("spill", kernel.name, f"{kernel.name}: new, and spills {spilled} B")
        for kernel in head.kernels
        if kernel.name not in known and kernel.binary and (spilled := kernel.binary.spilled_bytes)
    ]


def harms(base: Trace, head: Trace) -> list[Cause]:
    """Return the changes in compiled code that are bad news even where nothing was timed."""
    if not base.status == head.status == "ok":
        return []
    found = [cause for cause in _code_changes(base, head) if cause.kind in _HARMFUL_CODE]
    lost = [] if any(cause.kind == "wgmma" for cause in found) else _lost_wgmma(base, head)
    return found + lost + _new_spills(base, head)


def _by_name(trace: Trace) -> dict[str, list[Kernel]]:
    kernels = defaultdict(list)
    for kernel in trace.kernels:
        kernels[kernel.name].append(kernel)
    return kernels


def _matched(base: Trace, head: Trace) -> Iterator[tuple[Kernel, Kernel]]:
    """Pair kernels of one name in their order. Spare ones are compared with the other's last."""
    old = _by_name(base)
    for name, new in _by_name(head).items():
        if name in old:
            shorter = min(old[name], new, key=len)
            yield from zip_longest(old[name], new, fillvalue=shorter[-1])


def _differences(old: Kernel, new: Kernel) -> Iterator[tuple[str, str]]:
    if old.binary and new.binary and old.binary != new.binary:
        yield from _binary_differences(old.binary, new.binary)
    if old.grid != new.grid and old.grid and new.grid:
        yield "grid", f"programs {math.prod(old.grid)} → {math.prod(new.grid)}"
    before, after = old.scalars or {}, new.scalars or {}
    for name in [name for name in after if before.get(name, after[name]) != after[name]][
        :_MOST_TILES
    ]:
        yield "argument", f"argument {name} {before[name]} → {after[name]}"


def _binary_differences(old: Binary, new: Binary) -> Iterator[tuple[str, str]]:
    if old.digest != new.digest:  # A renamed or unused constant changes nothing.
        tiles = [key for key in new.tiles if old.tiles.get(key, new.tiles[key]) != new.tiles[key]]
        for key in tiles[:_MOST_TILES]:
            yield "tiles", f"{key} {old.tiles[key]} → {new.tiles[key]}"
    if old.registers != new.registers:
        yield "code", f"registers {old.registers} → {new.registers}"
    if old.spilled_bytes != new.spilled_bytes:
        kind = "spill" if new.spilled_bytes > old.spilled_bytes else "code"
        what = "spills" if new.tiles else "local memory"
        yield kind, f"{what} {old.spilled_bytes} → {new.spilled_bytes} B"
    if old.shared_bytes != new.shared_bytes:
        yield (
            "code",
            f"shared memory {units.size(old.shared_bytes)} → {units.size(new.shared_bytes)}",
        )
    if bool(old.wgmma) != bool(new.wgmma):
        yield ("wgmma", "lost wgmma") if old.wgmma else ("code", "now uses wgmma")
    elif old.serialised != new.serialised:
        yield ("wgmma", "wgmma now serialised") if new.serialised else ("code", "wgmma overlapped")
    if old.instructions != new.instructions:
        yield "code", f"instructions {old.instructions} → {new.instructions}"
    elif old.digest != new.digest:
        yield "code", "different machine code"


def _launch_changes(base: Trace, head: Trace) -> list[Cause]:
    counts: dict[str, int] = defaultdict(int)
    for sign, trace in ((-1, base), (1, head)):
        for kernel in trace.kernels:
            counts[_called(kernel)] += sign * kernel.launches
    added, removed = (", ".join(n for n, c in counts.items() if sign * c > 0) for sign in (1, -1))
    if not (added or removed):
        return []
    total = sum(counts.values())
    count = _more_or_fewer(total, "launch", "launches") if total else "other kernels"
    which = f"{added} in place of {removed}" if added and removed else added or removed
    return [Cause("launch", which, f"{count}: {which}")]


def _more_or_fewer(count: int, one: str, many: str) -> str:
    way = "more" if count > 0 else "fewer"
    return f"one {way} {one}" if abs(count) == 1 else f"{abs(count)} {way} {many}"


def _called(kernel: Kernel) -> str:
    if kernel.binary and kernel.binary.tiles:  # Triton's.
        return kernel.name
    for pattern, plain in _KERNEL_NAMES.items():
        if not kernel.binary and re.search(pattern, kernel.name):
            return plain
    # Of a C++ template, keep the function and the first functor or kernel that it wraps.
    outer, *inner = re.findall(r"(\w+)(?=[<(,>]|$)", kernel.name) or [kernel.name]
    wrapped = [name for name in inner if re.search("Functor|_cuda$|Ops$", name)]
    return (f"{outer}<{wrapped[0]}>" if wrapped else outer)[:_LONGEST_NAME]


def _buffer_changes(base: Trace, head: Trace, grew: bool) -> list[Cause]:
    if base.buffers is None or head.buffers is None:
        return []
    count = head.buffers - base.buffers
    old, new = base.buffer_bytes or 0, head.buffer_bytes or 0
    if count and (count > 0) == grew == (new > old):
        text = f"{_more_or_fewer(count, 'buffer', 'buffers')}: {units.size(abs(new - old))}"
    elif old != new and grew == (new > old):
        text = f"{'larger' if grew else 'smaller'} buffers: {units.size(old)} → {units.size(new)}"
    else:
        text = f"buffers are held for {'longer' if grew else 'less long'}"
    return [Cause("buffer", "buffers", text)]


def _host_delay(base: Trace, head: Trace, before: float, after: float, on_cpu: bool) -> Cause:
    """It names a function only if that accounts for half of the change."""
    sign, change = (1 if after > before else -1), abs(after - before)
    moved = {
        name: sign * (head.python_seconds.get(name, 0) - base.python_seconds.get(name, 0))
        for name in base.python_seconds | head.python_seconds
    }
    place = max(moved, key=moved.__getitem__, default="")
    what = "less work on the host" if sign < 0 else "more work" if on_cpu else "a host delay"
    text = f"{what}: {units.seconds(change)}"
    if place and moved[place] >= change / 2:
        return Cause("host", place, f"{text} a call, most of it in {place}")
    return Cause("host", "", f"{text} a call")


def _sameness(base: Trace, head: Trace, slower: bool, control_moved: bool | None) -> Cause:
    kernels = [*base.kernels, *head.kernels]
    same = "same binary"
    if unseen := [_called(kernel) for kernel in kernels if not kernel.binary]:
        same = f"same launches (the machine code of {unseen[0]} was not looked at)"
    elif not kernels:
        same = "no kernel was recorded"
    if control_moved:
        verb = "slowed" if slower else "sped up"
        return Cause("machine", "", f"{same}, and the baseline {verb} too: suspect the machine")
    text = same if control_moved is None else f"{same}, and the baseline held still"
    sign = 1 if slower else -1
    moved = {
        _called(new): sign * (new.seconds - old.seconds)
        for old, new in _matched(base, head)
        if old.seconds is not None and new.seconds is not None
    }
    if len(moved) > 1 and moved[most := max(moved, key=moved.__getitem__)] > 0:
        text += f"; {most} moved most"
    compared = kernels and all(kernel.scalars is not None for kernel in kernels)
    places = "inputs, layouts" if compared else "arguments, layouts"
    return Cause("same", "", f"{text}: look at its {places} and launch options")
