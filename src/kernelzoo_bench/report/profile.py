"""A profile as terminal text."""

from collections import defaultdict

from tabulate import tabulate

from ..schema.profiles import Profile, ProfileEvent

# C++ template names run to thousands of characters. The trace has them whole.
_LONGEST_NAME = 110


def as_text(profile: Profile, top: int) -> str:
    blocks = []
    if profile.kernels:
        busy = f"GPU busy: {profile.busy_seconds / profile.calls * 1e6:.1f} µs per call"
        blocks.append(f"{_table('GPU kernel', profile.kernels, profile.calls, top)}\n{busy}")
    blocks.append(_table("CPU operator (self time)", profile.host, profile.calls, top))
    peak, state = profile.peak_bytes / 2**20, profile.state_bytes / 2**20
    if state:
        blocks.append(f"Peak memory: {peak + state:.2f} MiB, with {state:.2f} held between steps")
    else:
        blocks.append(f"Peak memory: {peak:.2f} MiB beyond the inputs")
    return "\n\n".join(blocks)


def _table(title: str, rows: list[ProfileEvent], calls: int, top: int) -> str:
    by_name = defaultdict(list)
    for row in rows:
        by_name[row.name].append(row)
    ranked = sorted(by_name.items(), key=lambda item: -_seconds(item[1]))
    if rest := [row for _, runs in ranked[top:] for row in runs]:
        ranked[top:] = [(f"({len(ranked) - top} more)", rest)]
    memory = any(row.allocated_bytes for row in rows)
    cells = [
        [
            f"{_seconds(runs) / calls * 1e6:.1f}",
            f"{_seconds(runs) / (_seconds(rows) or 1):.1%}",
            f"{len(runs) / calls:.3g}",
            *([f"{sum(r.allocated_bytes for r in runs) / calls / 2**20:.2f}"] if memory else []),
            name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…",
        ]
        for name, runs in ranked
    ]
    metrics = ["µs/call", "share", "runs/call", *(["net MiB/call"] if memory else [])]
    alignment = [*["right"] * len(metrics), "left"] if cells else None
    return tabulate(cells, [*metrics, title], disable_numparse=True, colalign=alignment)


def _seconds(rows: list[ProfileEvent]) -> float:
    return sum(row.seconds for row in rows)
