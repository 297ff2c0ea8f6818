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
    # The CPU allocator keeps no statistics, but reports each allocation to the profiler.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))
