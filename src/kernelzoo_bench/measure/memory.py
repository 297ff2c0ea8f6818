"""Peak memory of one call: the most that it holds at once, outputs included, inputs not."""

from collections.abc import Callable
from itertools import accumulate

import torch


def held_bytes(device: torch.device) -> int:
    """Return what all live tensors take. Only a GPU's allocator can tell."""
    held: int = (
        torch.cuda.memory_stats(device).get("requested_bytes.all.current", 0)
        if device.type == "cuda"
        else 0
    )
    return held


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    if device.type == "cuda":
        # Requested bytes, since the allocator's rounding depends on which blocks it has free.
        torch.cuda.reset_peak_memory_stats(device)
        before = held_bytes(device)
        call()
        peak: int = torch.cuda.memory_stats(device)["requested_bytes.all.peak"]
        return peak - before
    return max(accumulate(_cpu_changes(call), initial=0))


def allocations(call: Callable[[], object], device: torch.device) -> tuple[int, int]:
    """Return how many tensors a call allocates, and their bytes in all."""
    if device.type != "cuda":
        sizes = [change for change in _cpu_changes(call) if change > 0]
        return len(sizes), sum(sizes)
    torch.cuda.reset_accumulated_memory_stats(device)
    call()
    statistics = torch.cuda.memory_stats(device)
    return statistics["allocation.all.allocated"], statistics["requested_bytes.all.allocated"]


def _cpu_changes(call: Callable[[], object]) -> list[int]:
    # The CPU allocator keeps no statistics, but reports each allocation to the profiler.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return [event.nbytes() for event in events]
